"""A second device for machines that have none, on torch's ``PrivateUse1`` backend.

Its tensors are plain ones whose memory is the host's, and torch's CPU kernels compute their values.
Otherwise it behaves as CUDA does. It refuses CPU tensors and ``.numpy()``, has random numbers of
its own, and completes a non-blocking copy to the host only when something has waited for it.
A compiled graph overwrites its earlier results, as a CUDA graph does.

Torch cannot unregister a backend, so only ``pytest --stand-in`` imports this.
"""

import contextlib
import functools
import weakref
from collections import Counter

import torch
from torch._C import DispatchKey
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.library import fallthrough_kernel
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

NAME = "standin"
aten = torch.ops.aten
counts = Counter()  # Of "reads", which make the host wait, and of "uploads".
has_float64 = True

_AUTOCAST = "AutocastPrivateUse1"
_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # Their indices may be on the CPU.
_ON_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_WHOLE = {"_to_copy", "copy_", "convolution", "convolution_backward"}  # They pick a backend inside.
_READING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
_READING |= {"unique_consecutive", "bincount", "repeat_interleave"}

_HostGenerator, _has_storage = torch.Generator, torch._C._has_storage
_generator = _HostGenerator()
_generators = weakref.WeakValueDictionary()  # By address, as a kernel gets each in a new object.
_on_their_way = []  # Non-blocking copies to the host, as their targets and their values.
_storages = weakref.WeakValueDictionary()  # The device's, by the id of the host's that they show.


@contextlib.contextmanager
def without_float64():
    """Behave as Apple's MPS does."""
    global has_float64
    has_float64 = False
    try:
        yield
    finally:
        has_float64 = True


# Two views of one memory.


def _is_ours(value):
    return isinstance(value, (torch.Tensor, torch.device)) and _device_of(value).type == NAME


def _device_of(value):
    return getattr(value, "device", value)


def _on_host(value):
    if not _is_ours(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    host = torch.empty(0, dtype=value.dtype, device="cpu")
    return host.set_(
        value.untyped_storage().host, value.storage_offset(), value.shape, value.stride()
    )


def _on_device(host, tensor=None):
    """Return a tensor of the device, or change ``tensor``, to show the memory of ``host``."""
    if host.dtype == torch.float64 and not has_float64:
        raise TypeError("This device does not support float64.")
    memory = host.untyped_storage()
    storage = _storages.get(id(memory))
    if storage is None or storage.data_ptr() != memory.data_ptr():
        storage = torch._C._construct_storage_from_data_pointer(
            memory.data_ptr(), DEVICE, memory.nbytes()
        )
        storage.host, _storages[id(memory)] = memory, storage
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    place = storage, host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(DispatchKey.CPU, tensor, *place)


# Running an operation.


def _run(op, *args, **kwargs):
    if not torch._C._should_allow_numbers_as_tensors(op._opname):
        args = [_as_declared(x, kind, args[0]) for x, kind in zip(args, op._schema.arguments)]
    name, given = op._opname, tree_leaves((args, kwargs))
    if name not in _COPIES:
        _check_devices(op, given, indices=args[1] if name in _INDEXING else ())
    has_mask = name in _INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1])
    if name in _READING or has_mask:
        _read()
    hosts = {id(x): _on_host(x) for x in given}
    host_args, host_kwargs = tree_map(lambda x: hosts[id(x)], (args, kwargs))
    with _own_random_numbers() if torch.Tag.nondeterministic_seeded in op.tags else _AS_IT_IS:
        result = op(*host_args, **host_kwargs)
    tensors = {id(hosts[id(x)]): x for x in given if isinstance(x, torch.Tensor)}
    for x in filter(_is_ours, tensors.values()):
        if _place(hosts[id(x)]) != _place(x):  # It has been resized.
            _on_device(hosts[id(x)], x)

    def returned(value):
        if id(value) in tensors:
            return tensors[id(value)]
        return _on_device(value) if isinstance(value, torch.Tensor) else value

    return tree_map(returned, result)


_AS_IT_IS = contextlib.nullcontext()


def _as_declared(value, argument, first):
    """A Python kernel gets a number in place of the tensor that torch had made of it."""
    if isinstance(value, (int, float)) and isinstance(argument.type, torch.TensorType):
        return torch.tensor(value, dtype=torch.result_type(first, value))
    return value


def _place(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _check_devices(op, given, indices):
    for x in given:
        if isinstance(x, _HostGenerator) and x._cdata not in _generators:
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
        if not isinstance(x, torch.Tensor) or _is_ours(x) or not x.ndim:
            continue
        if not any(x is index for index in indices):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
        counts["uploads"] += 1


@contextlib.contextmanager
def _own_random_numbers():
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _copy(target, source, non_blocking=False):
    if _is_ours(target) or target.is_meta:
        counts["uploads"] += not _is_ours(source)
    elif non_blocking:
        _on_their_way.append((target, _on_host(source).clone()))
        return target.fill_(1)  # Whoever looks too early sees set flags and wrong numbers.
    else:
        _read()
    _on_host(target).copy_(_on_host(source))
    return target


def _to_copy(source, *, non_blocking=False, **options):
    return _copy(torch.empty_like(source, **options), source, non_blocking)


def _read():
    counts["reads"] += 1
    _arrive(len(_on_their_way))


def _arrive(count):
    for target, values in _on_their_way[:count]:
        target.copy_(values)
    del _on_their_way[:count]


# What torch asks of a backend besides its kernels.


class _Event:
    """It has happened when it is asked for the second time."""

    def __init__(self):
        self._copies, self._was_asked = list(_on_their_way), False

    def query(self):
        has_happened, self._was_asked = self._was_asked or not self._left(), True
        if has_happened:
            _arrive(self._left())
        return has_happened

    def synchronize(self):
        counts["reads"] += bool(self._left())
        _arrive(self._left())

    def _left(self):
        return sum(any(copy is own for own in self._copies) for copy in _on_their_way)


class _Stream(torch.Stream):
    def record_event(self):
        return _Event()


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)


class _Generator(_HostGenerator, metaclass=_AnyGenerator):
    """Takes the place of ``torch.Generator``, which a backend in Python cannot extend."""

    device = property(lambda self: DEVICE)

    def __new__(cls, device="cpu"):
        if not _is_ours(torch.device(device)):
            return _HostGenerator(device)
        self = super().__new__(cls)
        return _generators.setdefault(self._cdata, self)


class _Module(_DummyBackendModule):
    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def synchronize(self, device=None):
        _read()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def _as_a_cuda_graph(graph, inputs, **options):
    """A compiler whose graphs spoil their earlier results on the device whenever they run."""

    def compiler(graph, _):
        results = []

        def run(*args):
            for result in results:
                _on_host(result).fill_(1)
            outputs = graph(*args)
            given = {x.untyped_storage().data_ptr() for x in args if torch.is_tensor(x)}
            results[:] = [
                x for x in outputs if _is_ours(x) and x.untyped_storage().data_ptr() not in given
            ]
            return outputs

        return make_boxed_func(run)

    return aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)(graph, inputs)


def _linear_under_autocast(*tensors):
    with torch.autocast(NAME, enabled=False):
        return aten.linear(*(x.half() for x in tensors))


def _register_kernels(library):
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        if space != "aten" or not (has_kernel or (name in _WHOLE and not overload)):
            continue
        op = getattr(getattr(aten, name), overload or "default")
        kernel = {"copy_": _copy, "_to_copy": _to_copy}.get(name, functools.partial(_run, op))
        if name in _ON_METADATA:
            kernel = functools.partial(op._op_dk, DispatchKey.CPU)
        library.impl(op, kernel, "PrivateUse1")


_setup_privateuseone_for_python_backend(NAME, _Module())
DEVICE = torch.device(NAME, 0)
_register_kernels(_library := torch.library.Library("aten", "IMPL"))
(_anything := torch.library.Library("_", "IMPL")).fallback(fallthrough_kernel, _AUTOCAST)
_library.impl("linear", _linear_under_autocast, _AUTOCAST)
torch.Generator = _Generator
# Torch then pickles and copies them by their values, and needs no allocator for the device.
torch._C._has_storage = lambda tensor: not _is_ours(tensor) and _has_storage(tensor)
torch.accelerator.current_stream = lambda device=None: _Stream(DEVICE)
torch.accelerator.synchronize = lambda device=None: _read()
torch.compiler.set_default_backend(_as_a_cuda_graph)  # Inductor writes no code for this device.
