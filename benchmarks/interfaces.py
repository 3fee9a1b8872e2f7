"""One small and one large sweep through each way of running it, and the commands that read its store."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.headline import sampler_times
from benchmarks.timing import command, duration, header, ratio, row, seconds
from gmdist.sweep.request import make_request
from gmdist.sweep.spec.grid import points
from tests.processes import prefect_server, python, started, until
from tests.specs import write_spec

SPECS = {
    "Small: 2 cells of 100": {"samples": 100, "network": {"depth": 2}, "grid": {"width": [3, 37]}},
    "Large: 12 cells of 300,001": {
        "samples": 300_001,
        "network": {"depth": 3},
        "grid": {"width": [3, 37, 301], "activation": ["relu", "tanh"], "weights": ["normal", "uniform"]},
    },
}
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextmanager
def deployment(folder):
    """Runs a sweep on a server and a worker that are already up, from the request until it is complete."""
    with prefect_server(folder / "prefect") as (env, api):
        here = {"env": env | {"GMDIST_HOME": str(folder), "PREFECT_WORKER_QUERY_SECONDS": "1"}, "cwd": folder, **QUIET}
        manifest = Path(__file__).parents[1] / "deploy/prefect.yaml"
        subprocess.run(python("prefect", "work-pool", "create", "gmdist", "--type", "process"), check=True, **here)
        subprocess.run(
            python("prefect", "--no-prompt", "deploy", "--all", "--prefect-file", manifest), check=True, **here
        )
        path = f"/deployments/{api.get('/deployments/name/gmdist-sweep/refine').json()['id']}/create_flow_run"

        def answer(request):
            """A busy server turns a request away now and then."""
            return until(lambda: (reply := request()).is_success and reply.json())

        def run(spec, store):
            flow = answer(lambda: api.post(path, json={"parameters": {"spec": str(spec), "store": str(store)}}))
            poll = partial(api.get, f"/flow_runs/{flow['id']}")
            while flow["state_type"] in ("SCHEDULED", "PENDING", "RUNNING"):
                time.sleep(0.25)
                flow = answer(poll)
            assert flow["state_type"] == "COMPLETED", flow["state"]

        with started(*python("prefect", "worker", "start", "--pool", "gmdist"), **here):
            yield run


def script(spec, store):
    code = "import gmdist, sys; gmdist.run(*sys.argv[1:], report=True)"
    subprocess.run([sys.executable, "-c", code, spec, store], check=True, **QUIET)


def baseline(spec):
    """Importing torch, then sampling alone by each cell's fastest baseline, as if it used both cores perfectly."""
    experiment = make_request(spec).experiment
    cells = (experiment.cell(point).ensemble.network for point in points(experiment.axes))
    each = sum(min(sampler_times(network, budget=0.1)[1].values()) for network in cells)
    return (
        seconds(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True)) + each * spec["samples"] / 2
    )


def interfaces():
    theirs = [baseline(spec) for spec in SPECS.values()]
    header("Interface", *SPECS)
    row("The baseline", *map(duration, theirs))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        specs = [write_spec(folder, spec, f"{i}.toml") for i, spec in enumerate(SPECS.values())]

        def timed(label, run):
            walls = [
                statistics.median(
                    seconds(lambda s=spec: run(s, Path(tempfile.mkdtemp(dir=folder), "s"))) for _ in range(3)
                )
                for spec in specs
            ]
            row(label, *(f"{duration(wall)}; {ratio(other / wall)}" for wall, other in zip(walls, theirs, strict=True)))

        timed("`gmdist.run` in a script", script)
        timed("`gmdist run --no-prefect`", lambda spec, store: command("run", spec, "--store", store, "--no-prefect"))
        timed("`gmdist run`", lambda spec, store: command("run", spec, "--store", store))
        with deployment(folder) as run:
            timed("A deployment", run)
        for spec in specs:
            command("run", spec, "--no-prefect", cwd=folder)
        for verb, *rest in (["status"], ["report"], ["export", "x.csv", "--force"]):
            walls = (command(verb, f"runs/{spec.stem}.zarr", *rest, cwd=folder)[0] for spec in specs)
            row(f"`gmdist {verb}`", *map(duration, walls))
