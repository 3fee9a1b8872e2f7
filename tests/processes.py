"""Real processes for the tests: starting them, waiting for them, and a Prefect server on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import gmdist.flows  # noqa: F401  (turns telemetry off for the servers that start here)
import httpx
import psutil


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


@contextmanager
def started(*command, **options):
    """A process that is ended afterwards, with everything that it started."""
    process = psutil.Popen([str(part) for part in command], **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


@contextmanager
def prefect_server(home):
    """The environment that points at it, and a client of its API."""
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    env = os.environ | {
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": url,
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2",
    }
    command = [
        sys.executable,
        "-m",
        "prefect",
        "server",
        "start",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--no-ui",
    ]
    with started(*command, env=env, stdout=subprocess.DEVNULL), httpx.Client(base_url=url, timeout=60) as api:

        def answers():
            with suppress(httpx.TransportError):
                return api.get("/health").is_success

        until(answers)
        yield env, api


def python(*arguments):
    return [sys.executable, "-m", *map(str, arguments)]


def all_ended(processes):
    def ended(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == "zombie"
        return True

    return all(map(ended, processes))


@contextmanager
def dask_cluster(workers, host="127.0.0.1", scheduler_prefix=(), env=None):
    """A scheduler's address and process, and the workers' processes. `workers` holds a command prefix for each."""
    port = free_port()
    address, quiet = f"tcp://{host}:{port}", {"stderr": subprocess.DEVNULL, "env": env}
    no_dashboard = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:
        command = python("dask", "scheduler", "--host", host, "--port", port, *no_dashboard)
        scheduler = stack.enter_context(started(*scheduler_prefix, *command, **quiet))
        command = python("dask", "worker", address, "--nthreads", 1, "--no-nanny", *no_dashboard)
        yield address, scheduler, [stack.enter_context(started(*prefix, *command, **quiet)) for prefix in workers]
