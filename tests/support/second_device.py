"""A device with real values and CUDA's rules, on a CPU. For worker processes: importing it changes torch for good.

Its tensors are plain ones on torch's spare backend, over memory that the CPU allocated. So torch itself refuses
`.numpy()` and copies in `.cpu()`, and `.data`, `Module.to` and `deepcopy` work as on CUDA. One kernel runs every
operation on CPU aliases of that memory, after it has refused a mix of devices.
"""

import ctypes

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("second")
DEVICE, CPU = torch.device("second", 0), torch.device("cpu")

_aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_EXTENSION_DEVICE = 12
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# CUDA takes their indices from the CPU.
_INDEXING = (_aten.index, _aten.index_put_, _aten._index_put_impl_)
# Their CPU kernels only describe memory, so they serve any device.
_VIEWS = ("view", "as_strided", "_reshape_alias", "unfold", "set_.source_Storage_storage_offset", "set_.source_Tensor")


def _on_device(host):
    """The same memory, which the result keeps alive."""
    memory = torch.empty(0, dtype=torch.uint8, device=CPU).set_(host.untyped_storage())
    capsule = torch.utils.dlpack.to_dlpack(memory if len(memory) else memory.new_empty(1))
    device = (ctypes.c_int32 * 2).from_address(_capsule_address(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p))
    device[:] = _DLPACK_EXTENSION_DEVICE, 0
    storage = torch._C._from_dlpack(capsule).untyped_storage()
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return tensor.set_(storage, host.storage_offset(), host.shape, host.stride())


def _on_host(tensor):
    """The same memory, for as long as `tensor` lives."""
    if tensor.device != DEVICE:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CPU, memory.nbytes())
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return host.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _refuse_mixing(operation, arguments, keywords):
    checked = (arguments[0], arguments[2:]) if operation.overloadpacket in _INDEXING else arguments
    written = arguments[0] if operation._schema.is_mutable else None
    for value in tree_leaves((checked, keywords)):
        if torch.is_tensor(value) and value.device != DEVICE and (value.dim() or value is written):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {value.device}")


def _compute(operation, *arguments, **keywords):
    _refuse_mixing(operation, arguments, keywords)
    given = {}

    def lend(tensor):
        host = _on_host(tensor)
        given[id(host)] = tensor, host
        return host

    arguments, keywords = tree_map_only(torch.Tensor, lend, (arguments, keywords))
    result = operation(*arguments, **{**keywords, **({"device": CPU} if "device" in keywords else {})})
    for tensor, host in given.values():
        if tensor.shape != host.shape:  # an empty output has grown
            tensor.set_(_on_device(host))
    return tree_map_only(torch.Tensor, lambda t: given[id(t)][0] if id(t) in given else _on_device(t), result)


def _copy(source, destination, non_blocking=False):
    _on_host(destination).copy_(_on_host(source))
    return destination


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `deepcopy`. torch would ask the backend's allocator, and this one has none."""
    if storage.device != DEVICE:
        return clone(storage)
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return _on_device(torch.empty(0, dtype=torch.uint8, device=CPU).set_(clone(host))).untyped_storage()


torch.UntypedStorage.clone = _clone_storage
_everything, _some = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(_compute, "PrivateUse1")
_some.impl("_copy_from", _copy, "PrivateUse1")
# As with CUDA, `parameter.data` may be given a tensor of the other device.
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _some.impl("_has_compatible_shallow_copy_type", lambda first, second: True, _key)
for _name in _VIEWS:
    _packet, _, _overload = _name.partition(".")
    _view = getattr(getattr(_aten, _packet), _overload or "default")
    _some.impl(_name, lambda *a, _view=_view, **k: _view.redispatch(_CPU_KERNEL, *a, **k), "PrivateUse1")
