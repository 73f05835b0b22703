"""Muon's update of many matrices at once: momentum, orthogonalisation, decay and the step."""

from hydralm.kernels.muon.op import prepare, select_backend
from hydralm.kernels.muon.reference import POLYNOMIALS, Part, Rule, Scalars

__all__ = ["POLYNOMIALS", "Part", "Rule", "Scalars", "prepare", "select_backend"]
