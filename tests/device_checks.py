"""Stand-ins for a GPU: torch's meta device under a watchful dispatch mode, and a mock of CUDA's caching allocator."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
CPU = torch.device("cpu")
META = torch.device("meta")
COPIES = (aten.copy_.default, aten._to_copy.default)
TAKE_INDICES_FROM_THE_CPU = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class DeviceFaults(TorchDispatchMode):
    """Collects the operations that a real device would refuse: those on two devices, and float64, which MPS lacks.

    A meta tensor has no values, so reading one back gives made-up ones. `operations` counts those on the device.
    """

    def __init__(self):
        super().__init__()
        self.faults = []
        self.operations = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # where composite operations arrive whole
            with self:
                decomposed = function.decompose(*args, **kwargs)
            if decomposed is not NotImplemented:
                return decomposed
        inputs = tensors_in(args, kwargs)
        checked = tensors_in(args[0], args[2:]) if function in TAKE_INDICES_FROM_THE_CPU else inputs
        devices = {tensor.device for tensor in checked if tensor.is_meta or tensor.ndim}  # a CPU scalar goes anywhere
        if len(devices) > 1 and function not in COPIES:
            self.faults.append(f"{function} mixes devices")
        result = self._run(function, args, kwargs)
        on_device = [tensor for tensor in (*inputs, *tensors_in(result)) if tensor.is_meta]
        self.operations += bool(on_device)
        if any(tensor.dtype is torch.float64 for tensor in on_device):
            self.faults.append(f"{function} uses float64")
        return result

    def _run(self, function, args, kwargs):
        source = args[0] if args and isinstance(args[0], torch.Tensor) and args[0].is_meta else None
        if source is None:
            return function(*args, **kwargs)
        if function is aten._local_scalar_dense.default:
            return True if source.dtype is torch.bool else 0
        if function is aten.nonzero.default:
            return source.new_empty((3, source.ndim), dtype=torch.int64)
        if function is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(source.shape, dtype=kwargs.get("dtype") or source.dtype)
        return function(*args, **kwargs)


class ReadBacks(DeviceFaults):
    """Also takes it as a fault when a value is read back from the device."""

    def _run(self, function, args, kwargs):
        reads = function in (aten._local_scalar_dense.default, aten.nonzero.default) or kwargs.get("device") == CPU
        if reads and args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            self.faults.append(f"{function} reads back")
        return super()._run(function, args, kwargs)


class CachingAllocator(TorchDispatchMode):
    """Counts every new tensor as a GPU's. As CUDA's allocator does, it keeps freed memory until `empty_cache`."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity
        self.allocated = 0
        self.reserved = 0
        self.peak = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            if not tensor.is_mkldnn and tensor.untyped_storage() not in self._storages:
                self._allocate(tensor.untyped_storage())
        return result

    def _allocate(self, storage):
        self._storages.add(storage)
        self.allocated += storage.nbytes()
        self.reserved = max(self.reserved, self.allocated)
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self.allocated -= size

    def empty_cache(self):
        self.reserved = self.allocated

    def mem_get_info(self, _device=None):
        return max(self.capacity - self.reserved, 0), self.capacity
