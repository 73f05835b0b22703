"""The one place that decides whether tiles move by TMA, the bulk copy engine of Hopper and later."""

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

ALIGNMENT = 16  # bytes
LONGEST_BOX_SIDE = 256


def is_legal(sheets: Tensor, box: tuple[int, ...]) -> bool:
    """Whether TMA can copy boxes of this shape to and from the tensor."""
    size = sheets.element_size()
    byte_counts = [sheets.data_ptr(), box[-1] * size, *(stride * size for stride in sheets.stride()[:-1])]
    return (
        sheets.stride(-1) == 1
        and all(count % ALIGNMENT == 0 for count in byte_counts)
        and max(box) <= LONGEST_BOX_SIDE
        and max(sheets.shape) < 2**31
    )


def tile_source(sheets: Tensor, rows: int, columns: int, wanted: bool) -> Tensor | TensorDescriptor:
    """A contiguous 3-D tensor in the form that `load_sheet` and `store_sheet` take."""
    box = (1, rows, columns)
    return TensorDescriptor.from_tensor(sheets, list(box)) if wanted and is_legal(sheets, box) else sheets
