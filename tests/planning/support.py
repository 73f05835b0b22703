"""Planners for tiny models, and a watch on what really runs."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hydralm.config.defaults import with_defaults
from hydralm.parallel.layout import plan_layout
from hydralm.planning.planner import Planner
from tests.support.models import tiny_config

SEQ_LEN = 64


def filled_config(*overrides, ranks=1):
    config = tiny_config(f"train.seq_len={SEQ_LEN}", "compile=none", *overrides)
    return with_defaults(config, torch.device("cpu"), ranks)


def planner_for(*overrides, ranks=1, dtype=torch.bfloat16):
    config = filled_config(*overrides, ranks=ranks)
    return Planner(config, plan_layout(config, ranks), config.kernels, dtype)


def meta_pass(model, rows):
    """The loss of a micro-batch, through every layer."""
    tokens = torch.empty(rows, SEQ_LEN, dtype=torch.int64, device="meta")
    return model.loss(tokens, tokens, tokens.int())[0]


class Watch(TorchDispatchMode):
    """Notes each op, and the bytes of the storages that ops make, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.ops, self.live, self.peak = set(), 0, 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.ops.add(op)
        result = op(*arguments, **options or {})
        given = _storages((arguments, options))
        for storage in _storages(result) - given:
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size):
        self.live -= size


def _storages(values):
    return {value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)}
