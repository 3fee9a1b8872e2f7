"""One run at a time in a folder, whichever nodes the runs are on.

`flock` cannot do this: many network filesystems lack it, or apply it to one node only. So the holder creates a file,
and touches it every second. A file that stays untouched is a dead run's. No two nodes' clocks are ever compared.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from filelock import SoftFileLease, SoftFileLock, Timeout

RENEWAL_SECONDS = 1.0
#: filelock needs every run on a store to agree on this.
EXPIRY_SECONDS = 30.0
#: After this many renewals are missed, the holder is probably dead, and the user is told of the wait.
_MISSED_RENEWALS = 3


class Lease:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lease = SoftFileLease(
            path, lease_duration=EXPIRY_SECONDS, heartbeat_interval=RENEWAL_SECONDS, thread_local=False
        )

    def acquire(self, patience: float) -> bool:
        """Wait up to `patience` seconds for a live holder, and for a dead one until its lease expires."""
        started = unchanged_since = time.monotonic()
        last_seen, has_told = self._last_renewal(), False
        while True:
            with suppress(Timeout):
                self._lease.acquire(timeout=RENEWAL_SECONDS, poll_interval=RENEWAL_SECONDS / 5)
                return True
            renewal, now = self._last_renewal(), time.monotonic()
            if renewal != last_seen:
                if renewal is not None and now - started > patience:
                    return False
                last_seen, unchanged_since = renewal, now
            # filelock has the first try at an expired lease.
            elif expiries := int((now - unchanged_since) / (EXPIRY_SECONDS + 3 * RENEWAL_SECONDS)):
                self._remove_expired(renewal, attempt=expiries)
            elif not has_told and now - unchanged_since > _MISSED_RENEWALS * RENEWAL_SECONDS:
                has_told = True
                print(
                    f"store: another run seems to have died; waiting about {EXPIRY_SECONDS:g} s for its lease to end",
                    file=sys.stderr,
                    flush=True,
                )

    def release(self) -> None:
        self._lease.release()

    def is_held(self) -> bool:
        """A run that was suspended for long enough may have lost it to another."""
        owner = self._lease.owner
        return owner is not None and owner.token == self._lease.token

    def _last_renewal(self) -> int | None:
        try:
            with self._path.open("rb") as file:  # NFS may answer a plain `stat` from its cache
                return os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return None

    def _remove_expired(self, renewal: int | None, attempt: int) -> None:
        """filelock removes no lease where two names cannot be swapped, as on NFS, nor one that a crash left empty.

        The guard keeps a second waiter from removing the first one's new lease. Each attempt has a guard of its own, in
        case a waiter was killed here.
        """
        with suppress(Timeout), SoftFileLock(f"{self._path}.expired-{renewal}-{attempt}", timeout=0):
            if self._last_renewal() == renewal:
                self._path.unlink(missing_ok=True)
