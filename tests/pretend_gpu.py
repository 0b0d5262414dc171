"""A CUDA device made of CPU memory, for machines without one.

Tensors say that they are on it, refuse to mix with others or to become arrays, and run out of room. So it shows that
the GPU's code paths work and what they hold. It shows nothing of a real GPU's speed, kernels or rounding.
"""

import threading
import weakref
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda:0")
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}


def tensors(*nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor) and not leaf.is_sparse]


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "pretends", False)


def is_cuda(value):
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


class Memory(TorchDispatchMode):
    """Whatever is computed from a tensor on the GPU is on it too, in the backward pass as well."""

    def __init__(self, room_bytes):
        super().__init__()
        self.room_bytes, self.used_bytes, self.peak_bytes, self.refused = room_bytes, 0, 0, 0

    def free(self, size_bytes):
        self.used_bytes -= size_bytes

    def take(self, tensor):
        if not on_gpu(tensor):
            storage = tensor.untyped_storage()
            if self.used_bytes + storage.nbytes() > self.room_bytes:
                self.refused += 1
                raise torch.OutOfMemoryError("CUDA out of memory")
            storage.pretends, self.used_bytes = True, self.used_bytes + storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)
            weakref.finalize(storage, self.free, storage.nbytes())
        return tensor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is not torch.ops.aten.copy_.default and any(map(on_gpu, tensors(args, kwargs))):
            for tensor in tensors(result):
                self.take(tensor)
        return result


class Rules(TorchFunctionMode):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def move(self, tensor, to_gpu):
        if on_gpu(tensor) == to_gpu:
            return tensor
        with torch._C._DisableTorchDispatch():
            copy = tensor.clone()
        return self.memory.take(copy) if to_gpu else copy

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if func == torch.Tensor.device.__get__:
            return CUDA if on_gpu(args[0]) else func(*args)
        if name == "cpu":
            return self.move(args[0], False)
        if name == "__deepcopy__":
            return self.move(func(*args), on_gpu(args[0]))
        if name == "to":
            targets = [*args[1:], *kwargs.values()]
            place = next((t for t in targets if isinstance(t, torch.device | str | torch.Tensor)), args[0])
            to_gpu = on_gpu(place) if isinstance(place, torch.Tensor) else is_cuda(place)
            args, kwargs = torch.utils._pytree.tree_map(lambda v: "cpu" if is_cuda(v) else v, (args, kwargs))
            return self.move(func(*args, **kwargs), to_gpu)
        if is_cuda(kwargs.get("device")) and name != "_parse_to":
            return self.move(func(*args, **kwargs | {"device": "cpu"}), True)
        given = tensors(args, kwargs)
        if any(map(on_gpu, given)):
            if name in ("numpy", "__array__"):
                raise TypeError("a tensor on the GPU cannot become an array")
            indexes_gpu = name in ("__getitem__", "__setitem__") and on_gpu(args[0])
            if name not in MAY_MIX and not indexes_gpu and any(t.ndim and not on_gpu(t) for t in given):
                raise RuntimeError(f"{name} got tensors on two devices")
        return func(*args, **kwargs)


@contextmanager
def pretend_gpu(monkeypatch, room_gb=8.0, capability=(8, 0)):
    """Within this, in every thread, torch has one CUDA device. Gives its `Memory`."""
    memory, run, autocast = Memory(room_gb * 2**30), threading.Thread.run, torch.autocast

    def run_with_gpu(thread):
        with memory, Rules(memory):
            run(thread)

    with monkeypatch.context() as patch, memory, Rules(memory):
        patch.setattr(threading.Thread, "run", run_with_gpu)
        patch.setattr(torch, "autocast", lambda device, *args, **kwargs: autocast("cpu", *args, **kwargs))
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        patch.setattr(
            torch.cuda, "mem_get_info", lambda device=None: (memory.room_bytes - memory.used_bytes, memory.room_bytes)
        )
        yield memory
