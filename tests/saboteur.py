"""A run that does harm at an exact moment: `saboteur SPEC STORE ADDRESS WORKERS MOMENT VICTIM`.

The victim is a process id, 0 for this process, or a file to fill the disk with.
"""

import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from distributed import Client

from gmdist.errors import GmdistError
from gmdist.sweep.api import execute
from gmdist.sweep.cluster.runner import Runner
from gmdist.sweep.request import make_request
from gmdist.sweep.store.objects import Objects

spec, store, address, workers, moment, victim = sys.argv[1:]
events, put = [], Objects.put


def happens(event):
    events.append(event)
    if event == moment and events.count(event) == {"reducing": 1, "preparing": 2}.get(event, 3):
        print("struck", flush=True)
        if victim.isdigit():
            os.kill(int(victim) or os.getpid(), signal.SIGKILL)
        else:
            with suppress(OSError):
                Path(victim).write_bytes(bytes(10**8))


def watched_put(*arguments, **options):
    happens("publishing" if "reducing" in events else "preparing")
    put(*arguments, **options)


@contextmanager
def progress(stage, seconds):
    yield lambda _: happens(stage)


Objects.put = watched_put
with Client(address) as client:
    client.wait_for_workers(int(workers))
    try:
        execute(make_request(spec, store), Runner(client), report=False, progress=progress)
    except GmdistError as error:
        sys.exit(f"error: {error}")
