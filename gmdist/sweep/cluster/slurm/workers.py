"""What a Slurm job with GPUs runs: a Dask worker for each card, and workers without one on its other cores.

The cards are those that Slurm has given the job, which only the job can know.
"""

import argparse
import os
import subprocess
import sys

#: CUDA's libraries take more of the host's memory, so a worker with a card gets this many shares of it.
_SHARES_WITH_A_CARD = 2


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--job-workers", type=int, help="How many to start, unless there are more cards.")
    parser.add_argument("--job-memory", type=int, help="Bytes, for all of them.")
    parser.add_argument("--name")
    job, dask_arguments = parser.parse_known_args()

    # A worker sees only its own card, which is therefore its `cuda:0`. With "", it sees none.
    # Where Slurm does not set the variable, the first worker takes the first card that it finds.
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
    cards += [""] * (job.job_workers - len(cards))
    shares = [_SHARES_WITH_A_CARD if card else 1 for card in cards]
    workers = []
    for number, (card, share) in enumerate(zip(cards, shares, strict=True)):
        own = ["--name", f"{job.name}-{number}", "--memory-limit", str(job.job_memory * share // sum(shares))]
        command = [sys.executable, "-m", "distributed.cli.dask_worker", *dask_arguments, *own]
        workers.append(subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": card}))

    # Each one's nanny restarts it after a crash. Once one has gone for good, the job ends, and a whole one replaces it.
    _, status = os.wait()
    for worker in workers:
        worker.terminate()
    sys.exit(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main()
