"""Tensors in host memory that behave as if they were on a GPU.

A mark on its storage says where a tensor is. As on a real GPU, an operation refuses tensors from
both sides, and NumPy cannot read the marked ones.
"""

import contextlib
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from jitsparse._runtime import interop

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


class Event(NamedTuple):
    kind: str  # wait, upload, launch, op (one of torch's launches), record or join
    name: str
    stream: "Stream"


class Log(list):
    def note(self, kind, name=""):
        self.append(Event(kind, name, Stream.current))

    def names(self, *kinds):
        return [event.name for event in self if event.kind in kinds]


log = Log()

#: What makes the host wait when its input is on a GPU.
WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "argwhere", "masked_select", "bincount", "unique", "unique_consecutive"),
    *("to_sparse", "to_sparse_csr", "to_sparse_csc"),
}
#: What may take tensors from both sides.
MIXING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
#: The types that CUDA cannot multiply, and into which it converts a negative float as 0.
UNSIGNED = {torch.uint16, torch.uint32, torch.uint64}


class Stream:
    device = GPU
    current = None

    def __init__(self, device=None):
        self.cuda_stream = id(self)

    def wait_stream(self, other):
        log.append(Event("join", "", self))

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: log.note("wait", "an event"))

    @contextlib.contextmanager
    def use(self):
        before, Stream.current = Stream.current, self
        try:
            yield
        finally:
            Stream.current = before


Stream.current = MAIN = Stream()


def install(patches, memory):
    @contextlib.contextmanager
    def select(device):
        assert device in (GPU, GPU.index)
        yield

    def refuse_to_export(tensor, export=interop.to_dlpack):
        if tensor.is_cuda:
            raise BufferError("NumPy cannot read memory on a GPU")
        return export(tensor)

    def record_stream(tensor, stream):
        assert tensor.is_cuda
        log.append(Event("record", "", stream))

    def run_backward(outputs, *args, run=torch.autograd._engine_run_backward, **kwargs):
        with _marking_gradients(outputs), memory:
            return run(outputs, *args, **kwargs)

    stand_ins = {"Stream": Stream, "stream": Stream.use, "device": select}
    for name, stand_in in (stand_ins | {"current_stream": lambda _=None: Stream.current}).items():
        patches.setattr(torch.cuda, name, stand_in)
    patches.setattr(torch.cuda, "current_device", lambda: GPU.index)
    patches.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    patches.setattr(torch.cuda, "synchronize", lambda _=None: log.note("wait", "the device"))
    patches.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    properties = SimpleNamespace(total_memory=80 << 30)
    patches.setattr(torch.cuda, "get_device_properties", lambda _=None: properties)
    patches.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    patches.setattr(Tensor, "record_stream", record_stream)
    patches.setattr(interop, "to_dlpack", refuse_to_export)
    patches.setattr(torch.autograd, "_engine_run_backward", run_backward)


class Memory(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # a CSRMatrix serves it, and its own calls come back here
        name = func.__name__
        kwargs = dict(kwargs or {})
        name = getattr(func.__self__, "__name__", name) if name == "__get__" else name
        if name in ("device", "is_cuda", "is_cpu") and args and isinstance(args[0], Tensor):
            there = {"device": GPU, "is_cuda": True, "is_cpu": False}
            return there[name] if _has(args[0], "on_gpu") else func(*args)
        if name in ("to", "cuda", "cpu"):
            return _to(name, *args, **kwargs)
        if name == "pin_memory":
            assert not _has(args[0], "on_gpu"), "only host memory can be pinned"
            return args[0] if _has(args[0], "pinned") else _mark(args[0].clone(), "pinned")
        if name == "is_pinned":
            return _has(args[0], "pinned")
        if name in ("numpy", "__array__", "__dlpack__") and _has(args[0], "on_gpu"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        return _compute(name, func, args, kwargs)


def _compute(name, func, args, kwargs):
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    there, here = ([t for t in inputs if _has(t, "on_gpu") is side] for side in (True, False))
    pinned = kwargs.pop("pin_memory", False)
    on_gpu = bool(there)
    if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
        target = torch.device(kwargs["device"])
        kwargs["device"] = CPU
        on_gpu = target.type == "cuda"
        if name.endswith("tensor"):  # it is made of its arguments
            args = [_to("to", arg, target) if isinstance(arg, Tensor) else arg for arg in args]
            if on_gpu and not inputs:
                log.note("wait", name)
    elif name in ("backward", "grad"):  # gradcheck makes some of their arguments in C++
        there += [_mark(tensor, "on_gpu") for tensor in here if there]
    elif name in ("__getitem__", "__setitem__"):
        _check_indexing(*args)
    elif there and any(t.ndim for t in here) and name not in MIXING:
        raise RuntimeError(f"{name}: expected all tensors to be on the same device")
    if there and name.strip("_") in ("mul", "rmul") and torch.result_type(*args) in UNSIGNED:
        raise NotImplementedError(f'"mul_cuda" not implemented for {there[0].dtype}')
    if there and _waits(name, args, kwargs):
        log.note("wait", name)

    result = func(*args, **kwargs)
    for tensor in there:
        _mark(tensor, "on_gpu")  # a sparse tensor gets new storage when it changes in place
    known = {id(storage) for tensor in inputs for storage in _storages(tensor)}
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    new = [t for t in outputs if not known.issuperset(map(id, _storages(t)))]
    for tensor in new if on_gpu or pinned else ():
        _mark(tensor, "on_gpu" if on_gpu else "pinned")
        if "empty" in name and tensor.nbytes < 1 << 24:
            tensor.untyped_storage().fill_(0x7B)  # so that an element nobody wrote shows
    in_place = name.endswith("_") and not name.endswith("__")
    if on_gpu and (new or in_place) and "empty" not in name:
        log.note("op", name)
    return result


def _waits(name, args, kwargs):
    if name == "repeat_interleave":
        return "output_size" not in kwargs and isinstance(args[-1], Tensor)
    if name == "copy_":
        return _has(args[0], "on_gpu") != _has(args[1], "on_gpu")
    return name in WAITING or (name == "coalesce" and not args[0].is_coalesced())


def _check_indexing(tensor, key, *value):
    parts = key if isinstance(key, tuple) else (key,)
    indices = [part for part in parts if isinstance(part, Tensor)]
    if not _has(tensor, "on_gpu"):
        if any(_has(index, "on_gpu") and index.ndim for index in indices):
            raise RuntimeError("indices should be on the CPU, like the tensor")
    elif any(isinstance(part, list) for part in parts) or any(
        index.dtype is torch.bool or not (index.ndim and _has(index, "on_gpu")) for index in indices
    ):
        log.note("wait", "indexing")
    elif indices and value and not isinstance(value[0], Tensor):
        log.note("wait", "assigning a number through an index")


def _to(name, tensor, *args, copy=False, **kwargs):
    if name != "to":
        args = (GPU if name == "cuda" else CPU,)
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        device = GPU if _has(args[0], "on_gpu") else CPU
    was_there = _has(tensor, "on_gpu")
    if device is not None and device.type == "meta":
        return tensor.to(device)
    there = was_there if device is None else device.type == "cuda"
    if there != was_there:
        if there:
            log.note("upload")
        if not (there and non_blocking and _has(tensor, "pinned")):
            log.note("wait", "a blocking copy")
    if was_there and there and dtype in UNSIGNED and tensor.is_floating_point():
        tensor = tensor.clamp(min=0)
    result = tensor.to(dtype=dtype, memory_format=layout or torch.preserve_format)
    if copy or there != was_there:
        result = result.clone()
    elif there and result is not tensor:
        log.note("op", "to")
    return _mark(result, "on_gpu") if there else result


def _storages(tensor):
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    if tensor._is_zerotensor() or functorch.is_legacy_batchedtensor(tensor):
        return [tensor]  # it has no storage, and takes the mark itself
    if tensor.layout is torch.strided:
        return [tensor.untyped_storage()]
    tensor = tensor.detach()
    if tensor.layout is torch.sparse_coo:
        arrays = tensor._values(), tensor._indices()
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        arrays = tensor.values(), tensor.crow_indices(), tensor.col_indices()
    else:
        arrays = tensor.values(), tensor.ccol_indices(), tensor.row_indices()
    return [array.untyped_storage() for array in arrays]


def _has(tensor, mark):
    with torch._C.DisableTorchFunction():
        return any(hasattr(storage, mark) for storage in _storages(tensor))


def _mark(tensor, mark):
    with torch._C.DisableTorchFunction():
        for storage in _storages(tensor):
            setattr(storage, mark, True)
        if tensor.layout is torch.strided and (dual := unpack_dual(tensor).tangent) is not None:
            _mark(dual, mark)
    return tensor


@contextlib.contextmanager
def _marking_gradients(outputs):
    """Mark the gradients that torch computes in C++, out of our sight, before Python gets them."""

    def mark(gradients):
        for gradient in gradients:
            if gradient is not None:
                _mark(gradient, "on_gpu")

    nodes = [out.grad_fn for out in outputs if _has(out, "on_gpu")]
    seen = set()
    hooks = []
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                hooks.append(node.register_prehook(mark))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
