"""The one place that decides whether tiles move by TMA, the bulk copy engine of Hopper and later."""

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hydralm.kernels.mamba3.tiles import Strided

ALIGNMENT = 16  # bytes
LONGEST_BOX_SIDE = 256


def _strides(x: Tensor) -> list[int]:
    """An axis of length 1 may have any stride; 16 suits TMA, and makes Triton compile nothing new."""
    return [stride if size > 1 else 16 for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True)]


def is_legal(x: Tensor, box: tuple[int, int]) -> bool:
    """Whether TMA can copy tiles of this shape to and from the last two axes of x."""
    byte_counts = [x.data_ptr(), *(count * x.element_size() for count in (box[1], *_strides(x)))]
    aligned = all(count > 0 and count % ALIGNMENT == 0 for count in byte_counts)
    return aligned and x.stride(-1) == 1 and max(box) <= LONGEST_BOX_SIDE and max(x.shape) < 2**31


def source_of(x: Tensor, box: tuple[int, int] | None = None) -> TensorDescriptor | Strided:
    """x [B, H, rows, columns] as `tiles.load` and `tiles.store` take it. `box` asks for TMA."""
    if x.stride(-1) != 1 and x.shape[-1] > 1:
        x = x.contiguous()
    if box is not None and is_legal(x, box):
        return TensorDescriptor(x, list(x.shape), [*_strides(x), 1], [1, 1, *box])
    return Strided(x, *_strides(x))
