"""Mamba-3: a state-space recurrence with a trapezoid rule, rotary phases and rank-R updates."""

from hydralm.kernels.mamba3.op import mamba3, select_backend
from hydralm.kernels.mamba3.operands import Mamba3Inputs, Mamba3State, Mamba3Weights

__all__ = ["Mamba3Inputs", "Mamba3State", "Mamba3Weights", "mamba3", "select_backend"]
