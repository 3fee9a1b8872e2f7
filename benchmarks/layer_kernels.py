"""The NNGP and NTK of networks of layers, beside neural-tangents, whose interpreter is $NEURAL_TANGENTS_PYTHON.

Times are CPU time for one pair of inputs. Without that variable, only gmdist is timed.
"""

import argparse
import json
import math
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import gmdist
from benchmarks import layer_kernels_floor as floor
from benchmarks.layer_kernels_cases import TUNED, UNTUNED
from benchmarks.timing import duration, hardware, header, one_thread, ratio, row
from gmdist.theory.kernels.layered import one_norm

ROWS = (*TUNED, *UNTUNED)
KINDS = ("nngp", "ntk")
DTYPES = ("float64", "float32")
#: How closely our float32 must agree with the peer's float64.
FLOAT32_TOLERANCE = 1e-3


@contextmanager
def peer_process():
    """A function that times a case in the peer's process, or None if there is no peer."""
    python = os.environ.get("NEURAL_TANGENTS_PYTHON")
    if not python:
        yield None
        return
    command = [python, Path(__file__).with_name("layer_kernels_peer.py")]
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore", "JAX_PLATFORMS": "cpu"}

    def ask(case, kind):
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            np.save(file.name, case.two_sets()[:, : max(case.batches)])
            request = {"layers": case.layers, "kind": kind, "batches": case.batches, "file": file.name}
            print(json.dumps(request), file=peer.stdin, flush=True)
            if not (line := peer.stdout.readline()):
                raise RuntimeError(f"neural-tangents failed on {case.title}")
            return json.loads(line)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=quiet) as peer:
        yield ask


def ours(case, kind, dtype, budget):
    """The CPU time a pair, in a call that takes about `budget` seconds, and the corner of its kernel."""
    function = gmdist.nngp_kernel if kind == "nngp" else gmdist.ntk_kernel
    kernel = partial(function, gmdist.Network(layers=case.layers), dtype=dtype, progress=False)
    x1, x2 = case.two_sets()
    kernel(x1[:4], x2[:16])  # compiles
    if case.inputs:  # the kernel of one set with itself, as for training
        kernel(x2[:1000])
        one_norm._table.cache_clear()  # making the table is part of the work
        start = time.process_time()
        kernel(x1[: case.inputs])
        return (time.process_time() - start) / case.inputs**2, kernel(x1[:1000], x2[:1000])[:4, :4]
    pairs = 64
    while True:
        columns = min(16 * math.ceil(pairs**0.5 / 16), len(x1))
        rows = min(math.ceil(pairs / columns), len(x1))
        start = time.process_time()
        result = kernel(x1[:rows], x2[:columns])
        took = time.process_time() - start
        if took > 0.7 * budget or rows == len(x1):
            return took / result.size, result[:4, :4]
        pairs = result.size * min(budget / took, 100)


def disagreement(own, theirs):
    theirs = np.array(theirs)
    return np.abs(own[: len(theirs), : len(theirs)] - theirs).max() / np.abs(theirs).max()


def compare(case, kind, peer, budget):
    """Print one row, and return our times by precision."""
    results = {dtype: ours(case, kind, dtype, budget) for dtype in DTYPES}
    own = {dtype: took for dtype, (took, _) in results.items()}
    cells = [case.title, kind.upper(), *map(duration, own.values())]
    if peer:
        answer = peer(case, kind)
        (double, _), (single, _) = best = [answer["best"][dtype] for dtype in DTYPES]
        errors = [disagreement(corner, answer["corner"]) for _, corner in results.values()]
        agree = errors[0] < case.tolerance and errors[1] < max(case.tolerance, FLOAT32_TOLERANCE)
        ratios = [ratio(double / own["float64"]), ratio(min(double, single) / own["float32"])]
        cells += [f"{duration(took)} ({batch})" for took, batch in best]
        cells += ratios if agree else ["THE KERNELS DIFFER"] * 2
        cells.append(", ".join(f"{error:.0e}" for error in errors))
    row(*cells)
    return own


def print_floor(times):
    header("Myrtle-5", "Operations an entry", "A pair", "Peak multiply-adds a second", "Floor", "gmdist", "Over it")
    for dtype in DTYPES:
        rate = floor.peak_rate(dtype)
        for kind, own in times.items():
            count = floor.operations(kind, dtype)
            counts = floor.operations_an_entry(kind, dtype), f"{count / 1e6:.0f} million", f"{rate / 1e9:.0f} billion"
            least = count / rate
            row(f"{kind.upper()}, {dtype}", *counts, duration(least), duration(own[dtype]), ratio(own[dtype] / least))


def layer_kernels(rows=ROWS, kinds=KINDS, budget=1.0):
    """Our float64 is set against the peer's float64, and our float32 against the faster of its two precisions."""
    times = {}
    with one_thread(), peer_process() as peer:
        theirs = ["Peer, float64 (batch)", "Peer, float32 (batch)", "Ratio, float64", "Ratio, float32", "Differences"]
        for title, cases in (("A pair, in CPU time", TUNED), ("Shapes that were not tuned", UNTUNED)):
            if names := [name for name in cases if name in rows]:
                header(title, "Kernel", *DTYPES, *(theirs if peer else []))
            for name in names:
                times[name] = {kind: compare(cases[name], kind, peer, budget) for kind in kinds}
    if "myrtle5" in times:
        print_floor(times["myrtle5"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layer_kernels", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--kind", choices=KINDS, help="both by default")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of each of gmdist's timed calls")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(unknown)}")
    print(hardware())
    layer_kernels(options.rows or ROWS, [options.kind] if options.kind else KINDS, options.seconds)
