"""M2RNN, a nonlinear recurrence with a matrix state (arXiv 2603.14360)."""

from hydralm.kernels.m2rnn.op import CLIP_RULES, m2rnn, select_backend

__all__ = ["CLIP_RULES", "m2rnn", "select_backend"]
