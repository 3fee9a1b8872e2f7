"""Running the flow from the command line, on the user's Prefect server or on an embedded one."""

import logging

from gmdist.flows.sweep import prepared, sweep
from gmdist.sweep.api import Outcome
from gmdist.sweep.options import Options
from gmdist.sweep.request import Request
from gmdist.sweep.runner import Runner
from gmdist.sweep.stages import Progress


def run_flow(spec: str, request: Request, options: Options, runner: Runner, progress: Progress) -> Outcome:
    prepared.set((request, runner, progress))
    return sweep(spec, request.location, options.cluster, options.workers, options.device)
