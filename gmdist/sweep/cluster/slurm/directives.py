"""What a job's `#SBATCH` directives ask for, read as sbatch reads them."""

import argparse
import os
import re
import shlex
from typing import NoReturn

from gmdist.errors import GmdistError

#: Each takes `[type:]count`, or several with commas. A job has one task on one node, so all mean much the same.
_COUNTS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
#: Each takes resources such as `gpu`, `gpu:4`, `gpu:a100:4` or `gres/gpu=4`, with commas.
_RESOURCES = ("gres", "tres-per-task")
_SHORT_NAMES = {"gpus": ["-G"], "clusters": ["-M"], "job-name": ["-J"]}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _options(directives: list[str]) -> dict[str, str]:
    """The last of a repeated option holds, a long one may be abbreviated, and `SBATCH_*` variables win."""
    parser = _Parser(add_help=False)
    for name in (*_COUNTS, *_RESOURCES, "clusters", "job-name"):
        parser.add_argument(f"--{name}", *_SHORT_NAMES.get(name, []), dest=name, default="")
    try:
        words = [word for line in directives for word in shlex.split(line, comments=True)]
        given = vars(parser.parse_known_args(words)[0])
    except ValueError as error:
        raise GmdistError(
            f"cluster: cannot read the Slurm directives ({error}); check jobqueue.slurm.job-extra-directives"
        ) from None
    return {name: os.environ.get(f"SBATCH_{name.upper().replace('-', '_')}", value) for name, value in given.items()}


def job_name(directives: list[str]) -> str:
    return _options(directives)["job-name"]


def require_this_cluster(directives: list[str]) -> None:
    """squeue and scancel would not see the jobs of another."""
    if other := _options(directives)["clusters"]:
        raise GmdistError(
            f"cluster: jobs cannot be sent to another Slurm cluster (--clusters={other}); "
            "leave that out, and run on that cluster's login node"
        )


def _name_and_count(resource: str) -> tuple[str, int]:
    name, *rest = re.split("[:=]", re.sub("^gres[:/]", "", resource))
    return name, int(rest[-1]) if rest and rest[-1].isdecimal() else 1


def _cards_among(resources: list[str]) -> int:
    cards = 0
    for name, count in map(_name_and_count, resources):
        if name == "gpu":
            cards += count
        elif name in ("shard", "mps"):  # parts of one card
            cards += min(count, 1)
    return cards


def cards_asked_for(directives: list[str]) -> int:
    """Names of partitions, features and nodes ask for none, even if they contain "gpu"."""
    options = _options(directives)
    requests = [[f"gpu:{count}" for count in options[name].split(",") if count] for name in _COUNTS]
    requests += [options[name].split(",") for name in _RESOURCES]
    return max(map(_cards_among, requests))


def with_a_card(directives: list[str]) -> list[str]:
    if cards_asked_for(directives):
        return directives
    # A second --gres replaces the first, so it repeats the other resources.
    resources = _options(directives)["gres"].split(",")
    others = [each for each in resources if _name_and_count(each)[0] not in ("", "none", "gpu")]
    return [*directives, f"--gres={','.join([*others, 'gpu:1'])}"]
