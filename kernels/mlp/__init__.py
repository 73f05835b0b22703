"""The feed-forward layer with a squared ReLU, as one op."""

from hydralm.kernels.mlp.op import relu2_mlp, select_backend

__all__ = ["relu2_mlp", "select_backend"]
