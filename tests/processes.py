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
from distributed import Security

_NO_DASHBOARD = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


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


def tls_settings(folder):
    """Writes keys into the folder. Returns the variables with which Dask uses them, and refuses plain TCP."""
    keys, prefix = Security.temporary(), "DASK_DISTRIBUTED__COMM__"
    for name, text in {
        "ca.crt": keys.tls_ca_file,
        "tls.crt": keys.tls_client_cert,
        "tls.key": keys.tls_client_key,
    }.items():
        (folder / name).write_text(text)
    settings = {f"{prefix}REQUIRE_ENCRYPTION": "True", f"{prefix}TLS__CA_FILE": str(folder / "ca.crt")}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        settings[f"{prefix}TLS__{role}__CERT"] = str(folder / "tls.crt")
        settings[f"{prefix}TLS__{role}__KEY"] = str(folder / "tls.key")
    return settings


@contextmanager
def dask_cluster(workers, host="127.0.0.1", scheduler_prefix=(), env=None, protocol="tcp"):
    """A scheduler's address and process, and the workers' processes. `workers` holds a command prefix for each."""
    port = free_port()
    address = f"{protocol}://{host}:{port}"
    with ExitStack() as stack:
        command = python("dask", "scheduler", "--protocol", protocol, "--host", host, "--port", port, *_NO_DASHBOARD)
        scheduler = stack.enter_context(started(*scheduler_prefix, *command, stderr=subprocess.DEVNULL, env=env))
        yield address, scheduler, [stack.enter_context(dask_worker(address, prefix, env)) for prefix in workers]


def dask_worker(address, prefix=(), env=None):
    command = python("dask", "worker", address, "--nthreads", 1, "--no-nanny", *_NO_DASHBOARD)
    return started(*prefix, *command, stderr=subprocess.DEVNULL, env=env)
