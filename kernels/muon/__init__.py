"""Muon's update of many matrices at once: momentum, orthogonalisation, decay and the step."""

from hydralm.kernels.muon.op import prepare, select_backend
from hydralm.kernels.muon.reference import POLYNOMIALS, Part, Rule, Scalars, iteration_dtype

__all__ = ["POLYNOMIALS", "Part", "Rule", "Scalars", "iteration_dtype", "prepare", "select_backend"]
