"""A stand-in for a GPU's autocast, which the meta device lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hydralm.common.torch_internals import tree_map_only
from hydralm.kernels.attention import document_attention

# From the lists in torch.amp's manual. Any other function runs in its inputs' precision.
_IN_BF16 = """
    linear matmul __matmul__ __rmatmul__ einsum mm bmm mv addmm addmv addbmm baddbmm conv1d conv2d
    conv_transpose1d prelu gru lstm rnn_tanh rnn_relu gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention multi_head_attention_forward
"""
_IN_FP32 = """
    softmax log_softmax softplus layer_norm group_norm normalize norm sum prod cumsum cumprod logsumexp
    exp expm1 log log1p log2 pow __pow__ __rpow__ reciprocal rsqrt
"""
PRECISIONS = dict.fromkeys(_IN_BF16.split(), torch.bfloat16) | dict.fromkeys(_IN_FP32.split(), torch.float32)


def _fusable(*qkv: Tensor) -> bool:
    return len(qkv) == 3 and all(x.dim() == 4 and x.shape[2:] == qkv[0].shape[2:] for x in qkv)


class _Casts(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if torch.is_autocast_enabled("cpu") and (dtype := PRECISIONS.get(name)):

            def cast(tensor: Tensor) -> Tensor:
                return tensor.to(dtype) if tensor.is_floating_point() else tensor

            args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        # The meta device would write out every score. A GPU's fused kernel keeps what ours does.
        if name == "scaled_dot_product_attention" and _fusable(*args[:3]):
            q, k, v = args[:3]
            return document_attention(q, k, v, q.new_zeros(q.shape[::2], dtype=torch.int32))
        return function(*args, **kwargs or {})


@contextmanager
def meta_autocast(enabled: bool) -> Iterator[None]:
    """The CPU's autocast switch stands for every device's, so that a mixer can turn it off as usual."""
    initialise = torch.autocast.__init__

    def on_cpu(self: torch.autocast, device_type: str, *arguments: Any, **options: Any) -> None:
        initialise(self, "cpu", *arguments, **options)

    with (
        mock.patch.object(torch.autocast, "__init__", on_cpu),
        torch.autocast("cpu", torch.bfloat16, enabled),
        _Casts(),
    ):
        yield
