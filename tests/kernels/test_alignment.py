import torch

from hydralm.kernels.alignment import aligned


def test_only_a_strided_or_shifted_tensor_is_copied():
    matrix = torch.randn(4, 8)
    assert aligned(matrix) is matrix
    for view in (matrix.T, matrix[:, :4], matrix.flatten()[1:]):
        copy = aligned(view)
        assert copy.is_contiguous() and copy.data_ptr() % 16 == 0 and torch.equal(copy, view)
