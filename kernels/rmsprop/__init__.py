"""RMSprop with one second moment for each row, for lookup tables whose gradients are mostly rows of zeros."""

from hydralm.kernels.rmsprop.op import measure_rows, select_backend, update
from hydralm.kernels.rmsprop.reference import Scalars, Table

__all__ = ["Scalars", "Table", "measure_rows", "select_backend", "update"]
