"""When a run gives up waiting for a worker with a GPU."""

from unittest.mock import Mock

import pytest

from gmdist.sweep.cluster.gpu_workers import GpuWorkers
from gmdist.sweep.routing import NoGpuError

ANSWERS = {"core": (False, ""), "card": (True, ""), "broken": (False, "no driver")}


def having_seen(*lists_of_workers, patience=300):
    client = Mock(submit=lambda _, workers, **__: Mock(result=lambda timeout: ANSWERS[workers[0].split()[0]]))
    gpus = GpuWorkers(client, patience)
    for workers in lists_of_workers:
        gpus.update(workers)  # asks
        gpus.update(workers)  # hears
    return gpus


def test_every_card_that_was_asked_for_is_waited_for_and_no_other():
    having_seen(["core"]).require_hope(1, expects_workers=False)
    having_seen(["core", "broken"]).require_hope(2, expects_workers=False)
    with pytest.raises(NoGpuError, match="no worker sees a GPU"):
        having_seen(["core"]).require_hope(0, expects_workers=False)
    with pytest.raises(NoGpuError, match="no driver"):
        having_seen(["broken 1", "broken 2"]).require_hope(2, expects_workers=False)


def test_a_pending_job_is_waited_for_until_three_rounds_of_cards_have_failed():
    having_seen([f"broken {card}" for card in range(8)]).require_hope(2, expects_workers=True)  # as with --exclusive
    having_seen(*([f"broken {job}"] for job in range(6))).require_hope(2, expects_workers=True)
    with pytest.raises(NoGpuError, match="no driver"):
        having_seen(*([f"broken {job}"] for job in range(7))).require_hope(2, expects_workers=True)


@pytest.mark.parametrize(("first", "message"), [("broken", "no driver"), ("card", "no worker with a GPU for")])
def test_patience_does_not_run_out_while_a_job_is_pending(first, message):
    gpus = having_seen([first, "core"], ["core"], patience=-1)
    gpus.require_hope(2, expects_workers=True)
    with pytest.raises(NoGpuError, match=message):
        gpus.require_hope(2, expects_workers=False)
