"""The habits of accelerators, acted out on the CPU. They show nothing about real hardware."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
MPS, CPU = torch.device("mps"), torch.device("cpu")


def _ten_bits(x):
    if x.dtype != torch.float32:
        return x
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class TF32(TorchDispatchMode):
    """Rounds the factors of matrix products and convolutions to 10 bits of mantissa."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        op, args = func.overloadpacket, list(args)
        if op in (aten.mm, aten.bmm, aten.mv, aten.convolution, aten._euclidean_dist):
            args[:2] = map(_ten_bits, args[:2])
        elif op in (aten.addmm, aten.baddbmm, aten.addmv):
            args[1:3] = map(_ten_bits, args[1:3])
        elif op in (aten._cdist_forward, aten.affine_grid_generator):  # These hide a product.
            args = tree_map_only(Tensor, _ten_bits, args)
        return func(*args, **kwargs or {})


def _is_mps(x):
    return isinstance(x, str | torch.device) and str(x).partition(":")[0] == "mps"


def _on_mps(x):
    return isinstance(x, Tensor) and x.__dict__.get("on_mps", False)


class FakeMPS(TorchFunctionMode):
    """Tensors that are sent to ``mps`` say that they are there, and refuse what MPS refuses.

    That is float64, border padding, decompositions, NumPy, and operands on the CPU.
    """

    MISSING = frozenset(["linalg_svdvals", "linalg_svd", "linalg_eigh", "linalg_pinv", "numpy"])
    MAY_MIX = frozenset(
        ["to", "copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type"]
    )

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, given = func.__name__, tree_leaves((args, kwargs))
        tensors = [x for x in given if isinstance(x, Tensor)]
        there = any(map(_on_mps, tensors))
        if name in ("__get__", "__set__"):
            return self._attribute(func, args, there)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs or {})
        if there and (name in self.MISSING or (name == "grid_sample" and "border" in given)):
            raise NotImplementedError(f"MPS cannot run this {name}")
        if there and name not in self.MAY_MIX and any(x.ndim and not _on_mps(x) for x in tensors):
            raise RuntimeError(f"{name} got tensors on both MPS and the CPU")

        if name == "cpu" or any(
            isinstance(x, str | torch.device) and str(x) == "cpu" for x in given
        ):
            there = False
        elif any(map(_is_mps, given)):
            there = True
        elif name in ("to", "copy_"):
            there = _on_mps(tensors[-1 if name == "to" else 0])
        args, kwargs = tree_map(lambda x: CPU if _is_mps(x) else x, (args, kwargs or {}))
        out = func(*args, **kwargs)
        if name in ("to", "cpu", "as_tensor") and out is args[0] and _on_mps(out) != there:
            out = out.clone()
        for x in tree_leaves(out) if there else ():
            if isinstance(x, Tensor):
                if x.dtype in (torch.float64, torch.complex128):
                    raise TypeError(f"{name} made {x.dtype}, which MPS lacks")
                x.on_mps = True
        return out

    def _attribute(self, func, args, there):
        name = func.__self__.__name__
        if func.__name__ == "__set__" and name == "data":
            args[0].on_mps = _on_mps(args[1])
        if there and name in ("device", "is_cpu", "is_mps"):
            return {"device": MPS, "is_cpu": False, "is_mps": True}[name]
        out = func(*args)
        if there and isinstance(out, Tensor):
            out.on_mps = True
        return out
