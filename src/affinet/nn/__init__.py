"""Equivariant layers, and the operations that are legal on their fields."""

from affinet.nn.containers import FieldSequential, Residual
from affinet.nn.equivar_layer import EquivarLayer
from affinet.nn.frames import equivariant_matrix, moving_frame, symbolic_frame, symbolic_invariants
from affinet.nn.invar_layer import InvarLayer
from affinet.nn.pde_step import PDEStep
from affinet.nn.pointwise import FieldDropout, FieldLinear, FieldNorm, Gate
from affinet.nn.pooling import FieldPool, GlobalPool

__all__ = [
    "EquivarLayer",
    "FieldDropout",
    "FieldLinear",
    "FieldNorm",
    "FieldPool",
    "FieldSequential",
    "Gate",
    "GlobalPool",
    "InvarLayer",
    "PDEStep",
    "Residual",
    "equivariant_matrix",
    "moving_frame",
    "symbolic_frame",
    "symbolic_invariants",
]
