"""Print benchmark tables as Markdown. Run it on an idle machine."""

import argparse
from importlib import import_module

from benchmarks.timing import hardware

BENCHMARKS = {"sampler": "headline", "mmd": "headline", "paper": "headline"}
BENCHMARKS |= {"kernels": "inference", "mnist_50k": "inference"}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; the first three by default"
)
names = parser.parse_args().names or list(BENCHMARKS)[:3]
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"unknown benchmarks: {', '.join(unknown)}")
print(hardware())
for name in names:
    getattr(import_module(f"benchmarks.{BENCHMARKS[name]}"), name)()
