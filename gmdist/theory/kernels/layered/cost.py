"""About how long a program takes on one core. It only sizes pieces of work and forecasts, and can be tuned freely."""

from functools import lru_cache

from gmdist.theory.kernels.layered.demand import entries, frame_read, frames_between_inputs
from gmdist.theory.kernels.layered.program import Activate, Attend, Gram, Linear, Operation, Program

#: For one entry of one kernel, in float64. They lie between those of a core with AVX2 and one with AVX-512.
_NANOSECONDS = {"arc": 0.9, "closed": 2.2, "series": 8.0, "taps": 0.45, "pointwise": 0.2, "product": 0.06}
#: What an operation costs however few its entries are.
_NANOSECONDS_TO_START = 1.0
_NTK_FACTOR = 1.7


def _nanoseconds_an_entry(operation: Operation) -> float:
    if isinstance(operation, Activate):
        activation = operation.activation
        return _NANOSECONDS["arc" if activation.sides else "closed" if activation.product else "series"]
    if isinstance(operation, Attend):
        return _NANOSECONDS["product"] * 2 * operation.places
    if isinstance(operation, Gram):
        return _NANOSECONDS["product"] * operation.channels
    return _NANOSECONDS["taps" if isinstance(operation, Linear) and operation.maps else "pointwise"]


@lru_cache(maxsize=16)
def seconds_per_pair(program: Program) -> float:
    total = 0.0
    for index, frame in frames_between_inputs(program).items():
        operation = program.operations[index]
        total += _NANOSECONDS_TO_START + entries(frame_read(operation, frame)) * _nanoseconds_an_entry(operation)
    return 1e-9 * total * (1 if program.kinds == 1 else _NTK_FACTOR)
