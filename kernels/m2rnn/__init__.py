"""M2RNN, a nonlinear recurrence with a matrix state (arXiv 2603.14360)."""

from hydralm.kernels.m2rnn.conv import causal_conv
from hydralm.kernels.m2rnn.cuda import select_backend
from hydralm.kernels.m2rnn.gate import gated_norm
from hydralm.kernels.m2rnn.op import CLIP_RULES, m2rnn

__all__ = ["CLIP_RULES", "causal_conv", "gated_norm", "m2rnn", "select_backend"]
