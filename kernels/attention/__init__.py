"""Causal attention within packed documents."""

from hydralm.kernels.attention.op import document_attention, select_backend
from hydralm.kernels.attention.reference import masked_attention

__all__ = ["document_attention", "masked_attention", "select_backend"]
