"""Routed SwiGLU experts, with dense or MXFP4 weights."""

from hydralm.kernels.experts.op import expert_linear, prepack, reads_fragments, routed_experts, select_backend
from hydralm.kernels.experts.weights import ExpertWeights

__all__ = ["ExpertWeights", "expert_linear", "prepack", "reads_fragments", "routed_experts", "select_backend"]
