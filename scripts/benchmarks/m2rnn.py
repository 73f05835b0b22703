"""M2RNN, forward and backward: 64 heads, K 64, V 16, one q and one k head, clip 1."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import OUTPUT_TOLERANCE, Workload, require_close, require_training_close
from hydralm.kernels.m2rnn import m2rnn
from hydralm.model.mixers.m2rnn import M2RNN, M2RNNConfig

WIDTH, HEADS, KEY_DIM, VALUE_DIM, CLIP = 1024, 64, 64, 16, 1.0


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _documents(batch: int, length: int, mean: int) -> Tensor:
    return (torch.rand(batch, length, device="cuda") < 1 / mean).cumsum(1).int()


def _inputs(batch: int, length: int) -> dict[str, Tensor]:
    return {
        "q": _random(batch, length, 1, KEY_DIM),
        "k": _random(batch, length, 1, KEY_DIM),
        "v": _random(batch, length, HEADS, VALUE_DIM),
        "f": torch.rand(batch, length, HEADS, device="cuda"),
        "weight": _random(HEADS, VALUE_DIM, VALUE_DIM).float() * VALUE_DIM**-0.5,
    }


def _differentiate(
    forward: Callable[[], Tensor], leaves: dict[str, Tensor], grad_y: Tensor
) -> dict[str, Tensor]:
    y = forward()
    grads = torch.autograd.grad(y, list(leaves.values()), grad_y.to(y.dtype))
    return {"y": y.detach(), **dict(zip(leaves, grads, strict=True))}


def _authors() -> Callable[..., tuple[Tensor, Tensor]] | None:
    try:
        from xma.layers.m2rnn import m2rnn as peer
    except ImportError:
        return None
    return lambda q, k, v, f, weight: peer(q, k, v, weight, f, gradient_clipping=CLIP)


def op(batch: int, length: int, document: int | None = None) -> Workload:
    inputs, grad_y = _inputs(batch, length), _random(batch, length, HEADS, VALUE_DIM)
    doc_ids = None if document is None else _documents(batch, length, document)
    ours, fallback = (partial(m2rnn, doc_ids=doc_ids, clip=CLIP, backend=name) for name in ("cuda", "torch"))

    def run(function: Callable[..., tuple[Tensor, Tensor]], dtype: torch.dtype | None = None) -> Callable:
        leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in inputs.items()}
        return partial(_differentiate, lambda: function(*leaves.values())[0], leaves, grad_y)

    peer = _authors() if doc_ids is None else None
    return Workload(
        ours=run(ours),
        check=lambda: require_training_close(run(ours)(), run(fallback, torch.float32)()),
        fallback=run(torch.compile(lambda *tensors: fallback(*tensors), fullgraph=True)),
        peer=None if peer is None else run(peer, torch.bfloat16),
    )


def step(batch: int) -> Workload:
    """One token, forward only."""
    state = _random(batch, HEADS, KEY_DIM, VALUE_DIM).float().tanh()
    tensors = _inputs(batch, 1).values()
    ours, fallback = (
        partial(m2rnn, *tensors, initial_state=state, backend=name) for name in ("cuda", "torch")
    )

    def check() -> None:
        got, expected = (dict(zip(("y", "state"), run(), strict=True)) for run in (ours, fallback))
        require_close(got, expected, OUTPUT_TOLERANCE)

    return Workload(ours=ours, check=check, fallback=torch.compile(lambda: fallback(), fullgraph=True))


def layer(batch: int, length: int) -> Workload:
    """The compiled layer at its initial weights, with packed documents."""
    config = M2RNNConfig(heads=HEADS, key_dim=KEY_DIM, value_dim=VALUE_DIM, clip=CLIP)
    ours, reference = (M2RNN(WIDTH, config, backend=name).cuda() for name in ("cuda", "torch"))
    reference.load_state_dict(ours.state_dict())
    x, grad_y = _random(batch, length, WIDTH), _random(batch, length, WIDTH)
    doc_ids = _documents(batch, length, 300)

    def run(module: M2RNN, x: Tensor, compiled: bool) -> Callable:
        forward = torch.compile(module, fullgraph=True) if compiled else module
        leaves = {"x": x.requires_grad_(), **dict(module.named_parameters())}
        return partial(_differentiate, lambda: forward(x, doc_ids), leaves, grad_y)

    exact, fast = run(reference, x.float(), compiled=False), run(ours, x, compiled=True)
    return Workload(
        ours=fast,
        check=lambda: require_training_close(fast(), exact()),
        fallback=run(reference, x, compiled=True),
    )


CASES = {
    "m2rnn": partial(op, 4, 4096),
    "m2rnn_packed": partial(op, 4, 4096, document=300),
    "m2rnn_long": partial(op, 1, 16384),
    "m2rnn_step": partial(step, 16),
    "m2rnn_layer": partial(layer, 4, 4096),
}
