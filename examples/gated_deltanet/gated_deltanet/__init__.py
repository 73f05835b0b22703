"""Gated DeltaNet (arXiv 2412.06464) for hydralm. Importing this package registers its mixer and its op."""

from gated_deltanet.mixer import GatedDeltaNet, GatedDeltaNetConfig
from gated_deltanet.op import gated_delta_rule

__all__ = ["GatedDeltaNet", "GatedDeltaNetConfig", "gated_delta_rule"]
