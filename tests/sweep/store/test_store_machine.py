"""In any order of events, a store equals a fresh run of what it claims, or refuses."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from gmdist import GmdistError
from gmdist.sweep import stages, tasks
from gmdist.sweep.api import no_progress
from gmdist.sweep.planner import plan_for
from gmdist.sweep.request import make_request
from gmdist.sweep.shards import run_shard
from gmdist.sweep.status import status
from gmdist.sweep.store.store import Store
from tests.stores import assert_is_what_it_claims, fresh, killed_at, run_here

NETWORKS = [
    {"depth": 2},
    {"depth": 2, "activation": "ReLU", "weight_variance": 2},  # the same network
    {"depth": 2, "weight_variance": 3},
]
SIZES = st.fixed_dictionaries(
    {
        "samples": st.sampled_from([50, 2500, 9000, 30_000]),
        "grid": st.fixed_dictionaries(
            {"width": st.lists(st.sampled_from([2, 4, 16, 40]), min_size=1, max_size=3, unique=True)}
        ),
    }
)
FILES = st.sampled_from(["samples/output/*", "samples/*/*", "_receipts/*", "_layout*/0*", "[a-r]*/*", "**/zarr.json"])


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.store, self.late = self.folder / "s.zarr", []
        self.meaning = {"seed": 0, "network": NETWORKS[0]}
        #: The seed and the weight variance of the store, once a run has certainly made it.
        self.tied_to = None
        #: Until a run has read them again, xarray shows files as the damage left them.
        self.is_damaged = self.layout_is_damaged = False

    def teardown(self):
        shutil.rmtree(self.folder)

    def _identity(self):
        return self.meaning["seed"], self.meaning["network"].get("weight_variance", 2)

    def _check_refusal(self, error):
        if "lost or damaged" in str(error) or "not a gmdist store" in str(error):
            assert self.layout_is_damaged
        else:
            assert "the store was drawn with" in str(error)
            assert self.tied_to != self._identity()

    @initialize(size=SIZES)
    def start(self, size):
        self.run(size | {"samples": 50})

    @rule(size=SIZES)
    def run(self, size):
        spec = self.meaning | size
        try:
            stats = run_here(spec, self.store).stats
        except GmdistError as error:
            self._check_refusal(error)
            return
        assert self.tied_to in (None, self._identity())
        self.tied_to, self.layout_is_damaged = self._identity(), False
        for width in size["grid"]["width"]:
            cell = stats.sel(width=width)
            assert cell.n_samples >= size["samples"]
            assert cell.mmd2 == pytest.approx(fresh(spec, width, int(cell.n_samples))[1].mmd2.item(), rel=1e-7)
        if not status(str(self.store)).missing.any():
            self.is_damaged = False
            assert_is_what_it_claims(self.store)
            assert "statistics: up to date" in status(str(self.store)).lines()

    @rule(size=SIZES, step=st.integers(0, 40) | st.integers(0, 260))
    def interrupted_run(self, size, step):
        with killed_at(step), suppress(GmdistError):
            run_here(self.meaning | size, self.store)
        self.look()

    @rule(size=SIZES, index=st.integers(0, 1))
    def shard(self, size, index):
        try:
            run_shard(make_request(self.meaning | size, self.store), (index, 2), "cpu", no_progress)
        except GmdistError as error:
            self._check_refusal(error)
        self.look()

    @rule(size=SIZES)
    def start_a_slow_shard(self, size):
        store = Store(str(self.store))
        with suppress(GmdistError), store.locked():
            plan = stages.prepare(plan_for(make_request(self.meaning | size, self.store), store), store)
            job = stages.job_for(plan, store, "cpu")
            job.check_store()
            self.late += [(job, runs) for runs, _ in plan.sample_tasks(1)]

    @precondition(lambda self: self.late)
    @rule()
    def slow_shards_finish(self):
        while self.late:
            with suppress(GmdistError):
                tasks.sample(*self.late.pop())
        self.look()

    @rule(network=st.sampled_from(NETWORKS), seed=st.sampled_from([0, 0, 1]), delete=st.booleans())
    def change_the_spec(self, network, seed, delete):
        self.meaning = {"seed": seed, "network": network}
        if delete:
            shutil.rmtree(self.store, ignore_errors=True)
            self.tied_to, self.is_damaged, self.layout_is_damaged = None, False, False

    @rule(pattern=FILES, how=st.sampled_from(["lose", "cut", "flip", "swap"]), pick=st.integers(0, 10**6))
    def damage(self, pattern, how, pick):
        files = sorted(path for path in self.store.glob(pattern) if path.is_file())
        if not files:
            return
        victim, other = files[pick % len(files)], files[pick // 7 % len(files)]
        data = bytearray(victim.read_bytes() or b" ")
        data[pick % len(data)] ^= 1
        harmed = {"flip": data, "cut": data[:9], "swap": other.read_bytes()}
        victim.unlink()  # it may have a second name
        if how != "lose":
            victim.write_bytes(harmed[how])
        self.is_damaged, self.layout_is_damaged = (
            True,
            self.layout_is_damaged or "_layout" in pattern or victim.parent == self.store,
        )

    @rule()
    def look(self):
        if not (self.store / "zarr.json").exists():
            return
        if not self.is_damaged:
            assert_is_what_it_claims(self.store, whole=False)
            return
        with suppress(GmdistError):
            state = status(str(self.store))
            if not state.missing.any() and state.statistics == "up to date":
                with suppress(ValueError):  # a flipped bit fails its checksum
                    assert_is_what_it_claims(self.store)


@pytest.mark.cluster
@pytest.mark.parametrize("lives", [3, pytest.param(30, marks=pytest.mark.cluster)])
def test_a_store_is_what_it_claims_or_refuses(lives, monkeypatch):
    monkeypatch.setattr("gmdist.sweep.planner._NOTABLE_CHUNKS", 1)  # so that small stores change their chunks too
    options = settings(
        max_examples=lives, stateful_step_count=15, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    run_state_machine_as_test(Life, settings=options)
