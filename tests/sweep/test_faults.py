"""What clusters do to jobs. Each run must equal an undisturbed one bit for bit, or fail soon with its cause."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest
import xarray as xr
from distributed import Client

import gmdist
from gmdist import GmdistError
from gmdist.sweep.cluster.runner import Runner
from tests.processes import all_ended, dask_cluster, dask_worker, python, started, tls_settings, until
from tests.specs import LONGER, SMALL, assert_same_store, cli, has_chunks, write_spec

pytestmark = pytest.mark.cluster
needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")


def sabotaged(spec, store, address, workers, moment, victim):
    result = subprocess.run(
        python("tests.saboteur", spec, store, address, workers, moment, victim),
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert "struck" in result.stdout, result.stderr
    return result


@pytest.mark.parametrize("workers", [1, 3])
def test_the_number_of_workers_changes_no_bit(workers, undisturbed, tmp_path):
    gmdist.run(LONGER, tmp_path / "s", workers=workers)
    assert_same_store(tmp_path / "s", undisturbed)


PHASES = {
    "creation": "preparing",
    "sampling": "sampling",
    "growth": "preparing",
    "reduction": "reducing",
    "publication": "publishing",
}


@pytest.mark.parametrize(
    ("victim", "phase"),
    [(v, p) for v in ("worker", "scheduler", "client") for p in PHASES if p != "publication" or v == "client"],
)
def test_a_kill_and_a_rerun(victim, phase, undisturbed, client, tmp_path):
    spec, store = write_spec(tmp_path, LONGER), tmp_path / "s"
    if phase == "growth":
        before = gmdist.run(LONGER | {"grid": {"width": [9, 500]}}, store, client)
    with dask_cluster([[], []]) as (address, scheduler, workers):
        pid = {"worker": workers[0].pid, "scheduler": scheduler.pid, "client": 0}[victim]
        result = sabotaged(spec, store, address, 2, PHASES[phase], pid)
    if victim == "worker":
        assert result.returncode == 0, result.stderr
    else:
        assert "error: cluster: lost the scheduler" in result.stderr or (victim, result.returncode) == ("client", -9)
        if phase == "growth":  # what the store had is still there
            xr.testing.assert_equal(xr.open_zarr(store).load(), before)
        gmdist.run(spec, store, client)
    assert_same_store(store, undisturbed)


def as_at_a_terminal():
    """A shell starts background jobs with Ctrl-C ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("how", ["ctrl-c", "sigterm", "sigkill"])
def test_an_interrupted_command_leaves_no_process(how, undisturbed, client, tmp_path):
    spec, store = write_spec(tmp_path, LONGER | {"samples": 400_000}), tmp_path / "s"
    env = os.environ | {"PREFECT_HOME": str(undisturbed.parent / "prefect")}
    with started(
        *python("gmdist", "run", spec, "--store", store),
        env=env,
        start_new_session=True,
        stderr=subprocess.PIPE,
        preexec_fn=as_at_a_terminal,
    ) as run:
        until(lambda: has_chunks(store))
        family = run.children(recursive=True)
        if how == "ctrl-c":
            os.killpg(run.pid, signal.SIGINT)
        else:
            run.send_signal(signal.SIGTERM if how == "sigterm" else signal.SIGKILL)
        assert run.wait(40) != 0
        until(lambda: all_ended(family), 20)
        assert how == "sigkill" or b"Traceback" not in run.stderr.read()
    assert len(family) >= 3
    stats = gmdist.run(LONGER, store, client)
    assert stats.variance.sel(width=500).notnull()
    assert stats.n_samples.min() == 20_000


def test_two_runs_at_once(undisturbed, address, tmp_path):
    command = python(
        "gmdist",
        "run",
        write_spec(tmp_path, LONGER),
        "--store",
        tmp_path / "s",
        "--no-prefect",
        "--cluster",
        address,
    )
    with started(*command, stderr=subprocess.PIPE) as first, started(*command, stderr=subprocess.PIPE) as second:
        errors = [run.communicate(timeout=120)[1] for run in (first, second)]
    assert sorted([first.returncode, second.returncode]) == [0, 1]
    assert any(b"another run is using" in error for error in errors)
    assert_same_store(tmp_path / "s", undisturbed)


def test_a_task_that_always_kills_its_worker(tmp_path):
    (tmp_path / "deadly.py").write_text(
        "import multiprocessing, os, torch\n"
        "def model():\n"
        "    return os._exit(1) if multiprocessing.parent_process() else torch.nn.Linear(1, 1)\n"
    )
    result = cli("run", write_spec(tmp_path, {"samples": 10, "model": "deadly:model"}), "--no-prefect", cwd=tmp_path)
    assert result.stderr.splitlines()[-1].startswith("error: cluster: a task killed its worker 4 times")


def test_no_worker_ever_arrives(tmp_path):
    with dask_cluster([]) as (address, _, _):
        env = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT": "4s"}
        result = cli("run", write_spec(tmp_path, SMALL), "--no-prefect", "--cluster", address, cwd=tmp_path, env=env)
    assert result.stderr.startswith("error: cluster: it has had no worker for 4 s")


@needs_root
def test_a_worker_that_cannot_see_the_store_is_caught_before_any_work(tmp_path):
    blind = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {tmp_path} && exec "$@"', "sh"]
    with dask_cluster([[], blind]) as (address, _, _):
        command = python("tests.saboteur", write_spec(tmp_path, SMALL), tmp_path / "s", address, 2, "never", 0)
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert "a worker cannot see" in result.stderr
    assert not has_chunks(tmp_path / "s")


@needs_root
def test_a_disk_that_fills_is_named(undisturbed, client, address, tmp_path):
    disk, spec = tmp_path / "disk", write_spec(tmp_path, LONGER)
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "none", disk], check=True)
    try:
        result = sabotaged(spec, disk / "s", address, 2, "sampling", disk / "ballast")
        assert "is full; free some space and rerun" in result.stderr
        (disk / "ballast").unlink()
        gmdist.run(spec, disk / "s", client)
        assert_same_store(disk / "s", undisturbed)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@needs_root
def test_a_disk_that_fills_keeps_the_last_report(undisturbed, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", tmp_path], check=True)
    try:
        assert cli("report", undisturbed, "--out", tmp_path).returncode == 0
        before = (tmp_path / "index.html").read_bytes()
        (tmp_path / "ballast").write_bytes(bytes(shutil.disk_usage(tmp_path).free - 20_000))
        assert "No space left" in cli("report", undisturbed, "--out", tmp_path).stderr
        assert (tmp_path / "index.html").read_bytes() == before
        (tmp_path / "ballast").unlink()
        assert cli("report", undisturbed, "--out", tmp_path).returncode == 0
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@contextmanager
def three_hosts():
    """A hub and two nodes, each a network namespace. Yields a command prefix for each."""
    names = [f"gmdist-{os.getpid()}-{i}" for i in range(3)]

    def ip(text):
        subprocess.run(["ip", *text.split()], check=True)

    with ExitStack() as stack:
        for name in names:
            if subprocess.run(["ip", "netns", "add", name], check=False).returncode:
                pytest.skip("network namespaces cannot be made here")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        ip(f"-n {names[0]} link add eth0 type bridge")
        for i, name in enumerate(names):
            if i:
                ip(f"-n {names[0]} link add port{i} master eth0 up type veth peer name eth0 netns {name}")
            ip(f"-n {name} address add 10.99.0.{i + 1}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
        yield [["nsenter", f"--net=/run/netns/{name}"] for name in names]


def wait_until_dropped(host, hub, address, env):
    code = f"""
from distributed import Client
from tests.processes import until
with Client({address!r}) as client:
    until(lambda: not any({host!r} in worker for worker in client.nthreads()), 60)
"""
    subprocess.run([*hub, sys.executable, "-c", code], env=env, check=True)


@needs_root
@pytest.mark.parametrize("outage", ["brief", "long"])
def test_a_sweep_over_tls_on_two_hosts_while_one_is_cut_off_and_restored(outage, undisturbed, tmp_path):
    """Prefect listens on the hub's loopback, which the nodes cannot reach."""
    env = os.environ | tls_settings(tmp_path) | {"PREFECT_HOME": str(undisturbed.parent / "prefect")}
    if outage == "long":
        env["DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL"] = "8s"
    spec, store = write_spec(tmp_path, LONGER), tmp_path / "s"
    with ExitStack() as stack:
        hub, *nodes = stack.enter_context(three_hosts())
        address, _, workers = stack.enter_context(dask_cluster(nodes, "10.99.0.1", hub, env, protocol="tls"))
        command = python("gmdist", "run", spec, "--store", store, "--cluster", address)
        run = stack.enter_context(started(*hub, *command, *["--no-prefect"] * (outage == "brief"), env=env))

        def set_link(node, state):
            subprocess.run([*hub, "ip", "link", "set", f"port{node}", state], check=True)

        until(lambda: has_chunks(store))
        until(lambda: b"ESTAB" in subprocess.check_output([*nodes[1], "ss", "--tcp"]))
        set_link(2, "down")
        time.sleep(4)
        assert run.poll() is None
        if outage == "brief":
            set_link(2, "up")
        else:
            set_link(1, "down")  # for good, so that only the restored host can finish the run
            wait_until_dropped("10.99.0.3", hub, address, env)
            set_link(2, "up")
            workers[1].wait(60)  # it learns that it was dropped, and Slurm or Kubernetes would start another
            assert run.poll() is None
            stack.enter_context(dask_worker(address, nodes[1], env))
        assert run.wait(150) == 0
        assert outage == "long" or workers[1].poll() is None
    assert_same_store(store, undisturbed)


def test_a_result_lost_with_the_last_worker_does_not_hang_the_run():
    with dask_cluster([[]]) as (address, _, workers), Client(address) as client:
        future = client.submit(int, "1")
        until(future.done)
        workers[0].kill()
        with pytest.raises(GmdistError, match="no worker for 2 s"):
            Runner(client, patience="2s")._result(future)
