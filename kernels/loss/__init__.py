"""The output head and its cross-entropy as one op."""

from hydralm.kernels.loss.op import head_cross_entropy, select_backend
from hydralm.kernels.loss.reference import IGNORED

__all__ = ["IGNORED", "head_cross_entropy", "select_backend"]
