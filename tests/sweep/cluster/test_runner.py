"""The runner names a cluster's failure, whichever call meets it first."""

from unittest.mock import Mock

import pytest
from distributed.comm import CommClosedError

from gmdist import GmdistError
from gmdist.sweep.cluster.runner import Runner


def test_a_call_that_is_cut_off_before_the_client_notices():
    client = Mock(status="running", run=Mock(side_effect=CommClosedError("Connection reset by peer")))
    with pytest.raises(GmdistError, match="lost the scheduler"):
        Runner(client).on_every_worker(str, None)
