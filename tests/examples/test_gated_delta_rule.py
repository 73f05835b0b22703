"""The example's op against the recurrence written out, one token at a time."""

import importlib.util
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from hydralm.ops import BackendError
from tests.support.numerics import assert_close

NAMES = ("y", "final", "q", "k", "v", "log_decay", "beta", "state")


def operands(length, dtype=torch.float64, device="cpu", heads=2, dim=16):
    q, k, v = torch.randn(3, 2, length, heads, dim, device=device)
    log_decay, beta = torch.randn(2, 2, length, heads, device=device)
    wide = torch.promote_types(dtype, torch.float32)
    tensors = [F.normalize(q, dim=-1).to(dtype), F.normalize(k, dim=-1).to(dtype), v.to(dtype)]
    tensors += [F.logsigmoid(log_decay + 3).to(wide), beta.sigmoid().to(dtype)]
    tensors += [torch.randn(2, heads, dim, dim, device=device, dtype=wide)]
    doc_ids = torch.zeros(2, length, dtype=torch.int32, device=device)
    for start in (5, 6, 64, 100):  # the other row is one document
        doc_ids[0, start:] += 1
    return tensors, doc_ids


def recurrence(q, k, v, log_decay, beta, state, doc_ids=None):
    outputs = []
    for t in range(q.shape[1]):
        if t and doc_ids is not None:
            state = state * (doc_ids[:, t] == doc_ids[:, t - 1]).view(-1, 1, 1, 1)
        state = state * log_decay[:, t].exp().view(*state.shape[:2], -1, 1)
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, dim=1), state


def assert_matches_the_recurrence(run, tensors, doc_ids, tolerance):
    results = []
    for function, given in ((run, tensors), (recurrence, [x.double() for x in tensors])):
        leaves = [x.detach().requires_grad_() for x in given]
        y, final = function(*leaves, doc_ids)
        loss = (y * tensors[2]).sum() + (final * tensors[5]).sum()
        results.append([y, final, *torch.autograd.grad(loss, leaves)])
    for name, got, expected in zip(NAMES, *results, strict=True):
        assert_close(got, expected, tolerance, name)


@pytest.mark.parametrize("length", [1, 7, 64, 150])
def test_the_chunked_form_is_the_recurrence(plugin, length):
    assert_matches_the_recurrence(plugin.gated_delta_rule, *operands(length), 1e-10)


class OneNode(torch.autograd.Function):
    """Stands in for fla's kernels: one autograd node, which knows nothing of documents."""

    @staticmethod
    def forward(ctx, *tensors):
        ctx.save_for_backward(*tensors)
        return recurrence(*tensors)

    @staticmethod
    def backward(ctx, *gradients):
        return torch.func.vjp(recurrence, *(x.detach() for x in ctx.saved_tensors))[1](gradients)


@pytest.mark.parametrize("backend", ["fla", "fla_kda"])
def test_the_custom_ops_keep_documents_apart_in_one_graph(plugin, backend, monkeypatch):
    def kernel(*tokens, scale, initial_state, output_final_state):
        return OneNode.apply(*tokens, initial_state)

    stand_in = types.SimpleNamespace(chunk_gated_delta_rule=kernel, chunk_kda=kernel)
    monkeypatch.setitem(sys.modules, "fla.ops", stand_in)
    monkeypatch.setattr(plugin.op, "_select", lambda *_: plugin.op.ops.Choice(backend, ""))
    torch.compiler.reset()
    compiled = torch.compile(plugin.gated_delta_rule, fullgraph=True, backend="aot_eager")
    tensors, doc_ids = operands(12, torch.float32)
    assert_matches_the_recurrence(compiled, tensors, doc_ids, 1e-5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_the_recurrence(compiled, tensors, doc_ids.flip(0, 1), 1e-5)


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("fla") is None, reason="needs fla-core")
@pytest.mark.parametrize("backend", ["fla", "fla_kda"])
def test_flas_kernels_are_the_recurrence(plugin, backend):
    tensors, doc_ids = operands(150, torch.bfloat16, "cuda", heads=4, dim=64)
    try:
        assert_matches_the_recurrence(
            lambda *given: plugin.gated_delta_rule(*given, backend), tensors, doc_ids, 2e-2
        )
    except BackendError as error:
        pytest.skip(str(error))
