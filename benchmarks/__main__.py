"""Print benchmark tables as Markdown. Run it on an idle machine."""

import argparse
from importlib import import_module

from benchmarks.timing import hardware

MODULES = {
    "headline": ["sampler", "mmd", "paper", "reduction"],
    "matrix": ["matrix", "others", "limits", "gpu"],
    "sweeps": ["scaling", "sizes", "million", "start_up"],
    "inference": ["kernels", "mnist_50k", "accuracies"],
    "two_sample": ["two_sample"],
}
BENCHMARKS = {name: module for module, names in MODULES.items() for name in names}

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
