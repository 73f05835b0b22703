"""The public ops. Each takes `backend="auto"`, `"torch"`, or the name of one of its GPU backends.

`register_op` adds a plugin's op, which `Op` describes. docs/api.md has examples.
Importing this module does not import Megatron.
"""

from hydralm.kernels.backend import BackendError, Choice, choose
from hydralm.kernels.description import Case, Efficiency, MicroBatch, Op, Work
from hydralm.kernels.documents import document_starts
from hydralm.kernels.experts import ExpertWeights, expert_linear, routed_experts
from hydralm.kernels.experts import prepack as prepack_experts
from hydralm.kernels.loss import head_cross_entropy
from hydralm.kernels.m2rnn import m2rnn
from hydralm.kernels.mamba3 import Mamba3Inputs, Mamba3State, Mamba3Weights, mamba3
from hydralm.kernels.mhc import Carry, Normalization, Projection
from hydralm.kernels.mhc import collapse as mhc_collapse
from hydralm.kernels.mhc import dynamic_read as mhc_dynamic_read
from hydralm.kernels.mhc import static_read as mhc_static_read
from hydralm.kernels.mhc import write as mhc_write
from hydralm.kernels.mxfp4 import Packed
from hydralm.kernels.mxfp4 import dequantise as mxfp4_dequantise
from hydralm.kernels.mxfp4 import quantise as mxfp4_quantise
from hydralm.kernels.registry import register_op

__all__ = [
    "BackendError",
    "Carry",
    "Case",
    "Choice",
    "Efficiency",
    "ExpertWeights",
    "Mamba3Inputs",
    "Mamba3State",
    "Mamba3Weights",
    "MicroBatch",
    "Normalization",
    "Op",
    "Packed",
    "Projection",
    "Work",
    "choose",
    "document_starts",
    "expert_linear",
    "head_cross_entropy",
    "m2rnn",
    "mamba3",
    "mhc_collapse",
    "mhc_dynamic_read",
    "mhc_static_read",
    "mhc_write",
    "mxfp4_dequantise",
    "mxfp4_quantise",
    "prepack_experts",
    "register_op",
    "routed_experts",
]
