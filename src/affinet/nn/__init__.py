"""Equivariant layers, and the operations that are legal on their fields."""

from affinet.nn.equivar_layer import EquivarLayer
from affinet.nn.invar_layer import InvarLayer
from affinet.nn.pde_step import PDEStep

__all__ = ["EquivarLayer", "InvarLayer", "PDEStep"]
