"""A pretend CUDA device: CPU storage, marked as on a card, that keeps CUDA's rules and counts what a card would do.

    with pretend_cuda(cards=2) as used:
        gmdist.nngp_kernel(network, x, device="cuda")
    assert used.launches < 100 and used.downloads == 1

It holds in this thread, and in every thread that starts later. Other processes get it in one of two ways:

- Any Python process, and its children, by `env=os.environ | environment(cards=2)`.
- A Dask worker by `--preload tests.pretend_cuda`, or `LocalCluster(preload=["tests.pretend_cuda"])`. It has one card.

There, `usage()` returns the counts and `reset()` clears them, as in `client.run(usage)`. CUDA_VISIBLE_DEVICES chooses
among the cards, and an empty one leaves none.

Triton is hidden: `import triton` fails, and `find_spec("triton")` is None. With `triton=True` its interpreter runs the
kernels. Each call is then one launch, listed under the kernel's name, and its tensors must be on the card. The
interpreter needs TRITON_INTERPRET=1 before Triton's first import, so use `environment(triton=True)` and a new process.

It says nothing of speed or of a card's rounding, and it has no streams, events or graphs.
"""

import copy
import os
import sys
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

NAME = "Pretend card"
MEMORY = 16 * 2**30


@dataclass
class Usage:
    """What this process has asked of its cards."""

    #: Operations that compute. Views and `empty` are none, and a batched QR is one for each matrix.
    launches: int = 0
    #: Copies to and from the host. They are counted neither as launches nor as synchronisations.
    uploads: int = 0
    downloads: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    #: Other waits for the card: item(), bool(), nonzero(), an index that is a mask, synchronize(), and so on.
    synchronisations: int = 0
    #: Float32 products and convolutions that torch's settings would have let a card round to TF32.
    tf32_launches: int = 0
    #: The launches, by name.
    operations: Counter = field(default_factory=Counter)
    #: The cards on which a context is open, numbered as the machine does. `reset` closes none.
    contexts: set = field(default_factory=set)
    #: The most bytes that tensors have held at once.
    peak_bytes: int = 0

    @property
    def transfers(self):
        return self.uploads + self.downloads

    @property
    def has_context(self):
        return bool(self.contexts)


class _Machine:
    def __init__(self, cards, memory):
        self.cards, self.memory, self.used = cards, memory, Usage()
        self.allocated, self.reserved = Counter(), Counter()
        self.generators = tuple(_Generator(f"cuda:{card}") for card in range(cards))

    def visible(self):
        names = os.environ.get("CUDA_VISIBLE_DEVICES")
        if names is None:
            return list(range(self.cards))
        return [int(name) for name in names.split(",") if name.strip().isdigit() and int(name) < self.cards]

    def open(self, card):
        if not self.visible():
            raise RuntimeError("No CUDA GPUs are available")
        if card >= len(self.visible()):
            raise RuntimeError("CUDA error: invalid device ordinal")
        self.used.contexts.add(self.visible()[card])
        return card

    def allocate(self, storage, card):
        size = storage.nbytes()
        if self.allocated[card] + size > self.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        storage.pretend_card = card
        self.allocated[card] += size
        self.reserved[card] = max(self.reserved[card], self.allocated[card])  # torch keeps what is freed
        self.used.peak_bytes = max(self.used.peak_bytes, self.allocated.total())
        weakref.finalize(storage, self.allocated.subtract, {card: size})


class _Thread(threading.local):
    current_card = 0
    has_mode = False


_machine = None
_thread = _Thread()


def usage():
    return copy.deepcopy(_machine.used)


def reset():
    vars(_machine.used).update(vars(Usage(contexts=_machine.used.contexts)))


def set_memory(memory):
    """The bytes that each card has from now on."""
    _machine.memory = memory


def count_launch(name, times=1):
    _machine.used.launches += times
    _machine.used.operations[name] += times


def _count_transfer(tensor, source, target):
    used, size = _machine.used, tensor.numel() * tensor.element_size()
    if source is None:
        used.uploads += 1
        used.uploaded_bytes += size
    elif target is None:
        used.downloads += 1
        used.downloaded_bytes += size
    else:
        count_launch("copy between cards")


# Where things are. A card is its index among the visible ones, and the host is None.


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def _card_of(tensor):
    return getattr(_storage(tensor), "pretend_card", None)


def _card_named(device):
    if device is None or isinstance(device, int):
        return device
    device = torch.device(device)
    if device.type != "cuda":
        return None
    return _thread.current_card if device.index is None else device.index


def _card_or_current(device=None):
    return _thread.current_card if device is None else _card_named(device)


def _name_of(card):
    return "cpu" if card is None else f"cuda:{card}"


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _mark_new(results, card, inputs=()):
    old = [_storage(each) for each in inputs]
    for storage in map(_storage, _tensors(results)):
        if storage is not None and not hasattr(storage, "pretend_card") and not any(storage is each for each in old):
            _machine.allocate(storage, card)
    return results


# Torch's operations, as a card would see them.

_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_"}
_NO_LAUNCH |= {"squeeze_", "unsqueeze_", "transpose_", "t_", "detach_", "as_strided_", "scalar_tensor"}
_ONLY_WAITS = {"_local_scalar_dense", "_linalg_check_errors"}
_WAITS = {"nonzero", "masked_select", "equal", "allclose", "bincount", "_unique2", "unique_dim", "unique_consecutive"}
_WAITS |= {"_linalg_eigh", "_linalg_svd"}
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm"}


def _may_use_tf32(name):
    if name in _PRODUCTS:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return name.startswith("convolution") and torch.backends.cudnn.conv.fp32_precision == "tf32"


def _is_composite(operation):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return has(operation.name(), "CompositeImplicitAutograd") and not has(operation.name(), "CPU")


@contextmanager
def _drawing_from(generator):
    """A card's random numbers leave the host's stream alone."""
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host)


class _OnCard(TorchDispatchMode):
    """Active during one call of torch that involves a card. What it makes is on that card."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch would spend seconds on importing its compiler

    def run(self, function, *args, **kwargs):
        _push_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            _pop_mode()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.namespace == "aten" and _is_composite(operation):  # inference mode leaves these whole
            return self.run(operation._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        draws = torch.Tag.nondeterministic_seeded in operation.tags and kwargs.get("generator") is None
        with _drawing_from(_machine.generators[self.card]) if draws else nullcontext():
            results = operation(*args, **kwargs)
        self._count(operation, args)
        is_literal = operation is torch.ops.aten.lift_fresh.default
        return _mark_new(results, self.card, () if is_literal else _tensors(args, kwargs))

    def _count(self, operation, args):
        name, used = operation.overloadpacket.__name__, _machine.used
        if name in _ONLY_WAITS:
            used.synchronisations += _card_of(args[0]) is not None
            return
        if operation.is_view or name in _NO_LAUNCH or name == "_unsafe_view" or operation.namespace != "aten":
            return
        has_mask = name in ("index", "index_put_") and any(each.dtype == torch.bool for each in _tensors(args[1]))
        fills = name == "index_put_" and args[2].numel() == 1  # torch does this as masked_fill_
        repeats = operation is torch.ops.aten.repeat_interleave.Tensor
        used.synchronisations += name in _WAITS or repeats or (has_mask and not fills)
        used.tf32_launches += _may_use_tf32(name) and args[0].dtype == torch.float32
        count_launch(name, args[0].shape[:-2].numel() if name == "linalg_qr" else 1)


# Torch's functions, as a program sees them.

_ATTRIBUTES = {
    Tensor.device.__get__: lambda card: torch.device("cuda", card),
    Tensor.is_cuda.__get__: lambda card: True,
    Tensor.is_cpu.__get__: lambda card: False,
    Tensor.__cuda_array_interface__.__get__: lambda card: {"version": 2},
    Tensor.get_device: lambda card: card,
}
_ANY_DEVICES = {"__get__", "__set__", "_has_compatible_shallow_copy_type", "_parse_to", "__repr__", "device"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


def _move(tensor, card, dtype=None, *, copy=False):
    source = _card_of(tensor)
    if source == card:
        convert = tensor.to if card is None else lambda **how: _OnCard(card).run(tensor.to, **how)
        return convert(dtype=dtype or tensor.dtype, copy=copy)
    if card is not None:
        _machine.open(card)
    moved = tensor.to(dtype or tensor.dtype, copy=True)
    _count_transfer(moved, source, card)
    return moved if card is None else _mark_new(moved, card)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    like = _tensors(args, kwargs)
    card = _card_of(like[0]) if like else _card_of(tensor) if device is None else _card_named(device)
    if card is None and _card_of(tensor) is None:
        return tensor.to(*args, copy=copy, **kwargs)
    return _move(tensor, card, dtype, copy=copy)


def _from_data(function, args, kwargs):
    data, device = args[-1], kwargs.get("device")
    like = args[0] if isinstance(args[0], Tensor) else None
    card = _card_named(device) if device is not None or like is None else _card_of(like)
    if isinstance(data, Tensor) and function is not Tensor.new_tensor and (card, _card_of(data)) != (None, None):
        return _move(data, card, kwargs.get("dtype"), copy=function is torch.tensor)
    if card is None:
        return function(*args, **kwargs)
    made = _move(function(*args, **kwargs | {"device": "cpu"}).detach(), card)
    return made.requires_grad_() if kwargs.get("requires_grad") else made


def _copy_across(function, args, kwargs, target, source):
    cards = _card_of(source), _card_of(target)
    _count_transfer(source, *cards)
    return function(*args, **kwargs)


def _with_uploaded_indices(index, card):
    """A card's tensor may be indexed by the host's, or by a list, at the cost of an upload each time."""
    parts = index if isinstance(index, tuple) else (index,)
    for part in parts:
        is_listed = isinstance(part, list | range) or (not isinstance(part, Tensor) and getattr(part, "ndim", 0))
        if is_listed or (isinstance(part, Tensor) and part.ndim and _card_of(part) is None):
            _count_transfer(torch.as_tensor(part), None, card)


def _require_one_device(name, card, tensors, generator):
    for tensor in tensors:
        if (other := _card_of(tensor)) != card and (other is not None or tensor.ndim):  # the host's scalars may mix
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{_name_of(card)} and {_name_of(other)}! (in {name})"
            )
    if generator is not None and (generator.device.type == "cuda") != (card is not None):
        raise RuntimeError(f"Expected a '{_name_of(card)}' generator but found '{generator.device.type}'")


class _Cuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if _machine is None:
            return function(*args, **kwargs)
        if function in _ATTRIBUTES and (card := _card_of(args[0])) is not None:
            return _ATTRIBUTES[function](card)
        if name in _ANY_DEVICES:
            return function(*args, **kwargs)
        if name in _FROM_DATA:
            return _from_data(function, args, kwargs)
        match name:
            case "to":
                return _to(*args, **kwargs)
            case "type_as":
                return _to(*args)
            case "cuda":
                return _move(args[0], _card_or_current(args[1] if args[1:] else kwargs.get("device")))
            case "cpu":
                return _move(args[0], None)
            case "pin_memory":
                _machine.open(_thread.current_card)
                return args[0].clone()
        if kwargs.get("pin_memory"):
            _machine.open(_thread.current_card)
            kwargs = kwargs | {"pin_memory": False}
        tensors = _tensors(args, kwargs)
        card = next((card for card in map(_card_of, tensors) if card is not None), None)
        if kwargs.get("device") is not None:  # a factory, which may be like a tensor that is elsewhere
            card, tensors = _card_named(kwargs["device"]), []
            kwargs = kwargs if card is None else kwargs | {"device": "cpu"}
        if card is None:
            _require_one_device(name, None, [], kwargs.get("generator"))
            return function(*args, **kwargs)
        return self._on_card(_machine.open(card), function, name, args, kwargs, tensors)

    def _on_card(self, card, function, name, args, kwargs, tensors):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(
                f"can't convert cuda:{card} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        if name in ("numpy", "tolist"):
            return function(_move(args[0], None), **kwargs)
        if name == "copy_" and isinstance(args[1], Tensor) and _card_of(args[0]) != _card_of(args[1]):
            return _copy_across(function, args, kwargs, *args[:2])
        checked = tensors
        if name in ("__getitem__", "__setitem__"):
            indices, values = _tensors(args[1]), _tensors(args[2:])
            if values and values[0].ndim and not indices and _card_of(args[0]) != _card_of(values[0]):
                return _copy_across(function, args, kwargs, args[0], values[0])
            _with_uploaded_indices(args[1], card)
            checked = [args[0], *values]
        _require_one_device(name, card, checked, kwargs.get("generator"))
        return _mark_new(_OnCard(card).run(function, *args, **kwargs), card, tensors)


_HostGenerator = torch.Generator


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class _Generator(_HostGenerator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        if _card_named(device) is None:
            return _HostGenerator(device)
        generator = super().__new__(cls)
        generator.card = _card_named(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return torch.device("cuda", self.card)


def _cuda_functions(machine):
    """What replaces the names in `torch.cuda`. Those that open a context on a real card do so here."""

    def opened(device=None):
        return machine.open(_card_or_current(device))

    def set_device(device):
        _thread.current_card = opened(device)

    @contextmanager
    def on_device(device):
        before, card = _thread.current_card, _card_named(device)
        _thread.current_card = before if card is None or card < 0 else opened(card)
        try:
            yield
        finally:
            _thread.current_card = before

    def synchronize(device=None):
        opened(device)
        machine.used.synchronisations += 1

    def empty_cache():
        machine.reserved = machine.allocated.copy()

    def properties(device=None):
        return SimpleNamespace(name=NAME, total_memory=machine.memory, major=9, minor=0, multi_processor_count=132)

    def manual_seed_all(seed):
        for generator in machine.generators:
            generator.manual_seed(seed)

    return {
        "is_available": lambda: bool(machine.visible()),
        "device_count": lambda: len(machine.visible()),
        "is_initialized": lambda: machine.used.has_context,
        "init": opened,
        "current_device": opened,
        "set_device": set_device,
        "device": on_device,
        "device_of": lambda tensor: on_device(_card_of(tensor)),
        "synchronize": synchronize,
        "is_current_stream_capturing": lambda: False,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: (9, 0),
        "mem_get_info": lambda device=None: (machine.memory - machine.reserved[opened(device)], machine.memory),
        "memory_allocated": lambda device=None: machine.allocated[_card_or_current(device)],
        "memory_reserved": lambda device=None: machine.reserved[_card_or_current(device)],
        "empty_cache": empty_cache,
        "default_generators": machine.generators,
        "manual_seed": lambda seed: machine.generators[_thread.current_card].manual_seed(seed),
        "manual_seed_all": manual_seed_all,
        "get_rng_state": lambda device="cuda": machine.generators[opened(device)].get_state(),
        "set_rng_state": lambda state, device="cuda": machine.generators[opened(device)].set_state(state),
    }


# Pickle takes a card's tensor through the host, and puts it back on the card of the same index.


def _pickled_location(storage):
    if _machine is None or not hasattr(storage, "pretend_card"):
        return None
    _machine.used.downloads += 1
    _machine.used.downloaded_bytes += storage.nbytes()
    return _name_of(storage.pretend_card)


def _unpickled(storage, location):
    if _machine is None or not location.startswith("cuda"):
        return None
    _machine.allocate(storage, _machine.open(_card_named(location)))
    _machine.used.uploads += 1
    _machine.used.uploaded_bytes += storage.nbytes()
    return storage


torch.serialization.register_package(1, _pickled_location, _unpickled)


@contextmanager
def _hidden_triton():
    before = sys.modules.get("triton")
    sys.modules["triton"] = None
    try:
        yield
    finally:
        del sys.modules["triton"]
        if before is not None:
            sys.modules["triton"] = before


def _counted_triton():
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    def launch(self, *args, **kwargs):
        if any(_card_of(each) is None for each in _tensors(args, kwargs)):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        count_launch(self.fn.__name__)
        with torch._C.DisableTorchFunction():
            return interpret(self, *args, **kwargs)

    return patch.object(GridExecutor, "__call__", launch)


@contextmanager
def _in_this_thread():
    """Torch's modes belong to a thread. This one does nothing while there is no pretend machine."""
    if _thread.has_mode:
        yield
        return
    _thread.has_mode = True
    try:
        with _Cuda():
            yield
    finally:
        _thread.has_mode = False


def _in_new_threads():
    bootstrap = threading.Thread._bootstrap_inner

    def with_mode(thread):
        with _in_this_thread():
            bootstrap(thread)

    return patch.object(threading.Thread, "_bootstrap_inner", with_mode)


@contextmanager
def pretend_cuda(cards=1, *, memory=MEMORY, triton=False):
    """A machine with this many cards, of `memory` bytes each. Yields its Usage, which is kept up to date."""
    global _machine
    before, machine = _machine, _Machine(cards, memory)
    with (
        patch.multiple(torch.cuda, **_cuda_functions(machine)),
        patch.object(torch, "Generator", _Generator),
        _counted_triton() if triton else _hidden_triton(),
        _in_new_threads(),
        _in_this_thread(),
    ):
        _machine = machine
        try:
            yield machine.used
        finally:
            _machine = before


_installed = ExitStack()


def install(cards=1, **options):
    """For the rest of this process's life."""
    _installed.enter_context(pretend_cuda(cards, **options))


def dask_setup(worker):
    if _machine is None:
        install()


def environment(cards=1, *, triton=False):
    """The variables that install it in a new Python process, and in those that it starts."""
    tests = Path(__file__).parent
    paths = [str(tests / "pretend_site"), str(tests.parent), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PRETEND_CUDA_CARDS": str(cards),
        "TRITON_INTERPRET": str(int(triton)),
    }
