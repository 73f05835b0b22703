"""Adding up the blocks' shares of several parameters' gradients at once."""

import ctypes

from torch import Tensor

from hydralm.kernels import nvrtc

COLUMNS, LANES, MATRICES = 16, 32, 4


def column_sums(*shares: Tensor, into: list[Tensor] | None = None) -> list[Tensor]:
    """`share.sum(0)` for each of up to MATRICES contiguous fp32 tensors, in one launch."""
    sums = into or [share.new_empty(share.shape[1:]) for share in shares]
    words = [
        word
        for share, total in zip(shares, sums, strict=True)
        for word in (share.data_ptr(), total.data_ptr(), len(share), total.numel())
    ]
    macros = {"COLUMNS": COLUMNS, "LANES": LANES, "MATRICES": MATRICES}
    kernel = nvrtc.load("column_sums.cu", "column_sums", sums[0].device, **macros)
    blocks = sum(-(-total.numel() // COLUMNS) for total in sums)
    kernel.launch((blocks,), COLUMNS * LANES, (ctypes.c_uint64 * (4 * MATRICES))(*words))
    return sums
