"""What every mixer must do: see no later token and no other document, decode, and learn."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from hydralm.checking.compare import OUTPUT, Result, attempt, check_case
from hydralm.common.comparison import worst_row_error
from hydralm.kernels.description import Case, MicroBatch, Shape, Tensors
from hydralm.kernels.registry import OPS
from hydralm.model.config import MixerSpec, ModelConfig
from hydralm.model.stack import HydraLM, build_mixer
from hydralm.model.sublayer import Branch, Context, Mix

Verdict = tuple[dict[str, float], str]  # the errors, and what is wrong, if anything

ROWS = 2
SHORTEST, LONGEST = 16, 1024  # the length is the run's, within these
DECODED_TOKENS = 4
VOCABULARY = 64  # for a mixer that takes a token embedding
PERTURBATION = 0.05  # relative to a parameter's own size
# For the worst token. A leak often shows in only one, where an average would hide it.
TOKEN_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def check_mixer(spec: MixerSpec, shape: Shape, model: HydraLM, batch: MicroBatch) -> Iterator[Result]:
    """On the torch backend in fp32, and as the model runs it. Then its GPU backends against torch."""
    layer_on = functools.cache(functools.partial(_build, spec, model.config, batch.device))
    op, chosen = OPS[spec.mixer.op] if spec.mixer.op else None, "torch"
    if op:
        chosen = op.select(model.kernels.backend_of(op.name), batch.device, batch.dtype, shape).backend
    length = min(max(batch.seq_len, SHORTEST), LONGEST)

    def judge(name: str, title: str, backend: str, dtype: torch.dtype) -> Result:
        small = replace(batch, rows=ROWS, seq_len=length, dtype=dtype)
        # Convolutions would round to TF32, by an algorithm that depends on the length.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            errors, fault = TESTS[title](layer_on(backend), small, model.config.width)
        return Result(name, backend, "mismatch" if fault else "ok", errors, note=fault)

    for backend, dtype in dict.fromkeys([("torch", torch.float32), (chosen, batch.dtype)]):
        for title in TESTS:
            name = f"{spec.region} {title}{'' if dtype == batch.dtype else ' fp32'}"
            yield attempt(name, backend, batch.device, functools.partial(judge, name, title, backend, dtype))
    if op:
        name = f"{op.name if spec.region == spec.type_name else spec.region} layer"
        yield from _check_layer(_layer_case(name, op.backends, layer_on, model.config.width, batch), batch)


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        yield


@torch.no_grad()
def _build(spec: MixerSpec, config: ModelConfig, device: torch.device, backend: str) -> Mix:
    """The same weights on every backend. None stays at zero, which would hide whatever it multiplies."""
    with _seeded(device), device:
        layer = Mix(build_mixer(spec, config, backend if spec.mixer.op else None), VOCABULARY, False)
        for parameter in layer.parameters():
            size = PERTURBATION * parameter.square().mean().sqrt()
            fan_in = parameter.shape[-1] if parameter.dim() else 1
            parameter.add_(size.where(size > 0, fan_in**-0.5) * torch.randn_like(parameter))
    layer.module.refresh()
    return layer


def _call(layer: Callable[..., Branch], t: Tensors, state: Any = None) -> Branch:
    """As a sublayer does, with its autocast and its token embedding."""
    context = Context(doc_ids=t.get("doc_ids"), tokens=t["tokens"])
    return layer(Branch(t["x"], None, None), state, context)  # type: ignore[arg-type]


def _draw(batch: MicroBatch, width: int) -> dict[str, Tensor]:
    """Rows of one document each."""
    tokens = torch.randint(VOCABULARY, (batch.rows, batch.seq_len), device=batch.device)
    return {"x": batch.noise(width), "tokens": tokens, "doc_ids": torch.zeros_like(tokens, dtype=torch.int32)}


def _verdict(pairs: list[tuple[Tensor, Tensor]], dtype: torch.dtype, fault: str) -> Verdict:
    got, expected = (torch.cat([side.flatten(0, -2) for side in sides]) for sides in zip(*pairs, strict=True))
    error = worst_row_error(got, expected)
    if not math.isfinite(error):
        return {OUTPUT: math.inf}, "the output is not finite"
    return {OUTPUT: error}, fault if error > TOKEN_TOLERANCES[dtype] else ""


@torch.no_grad()
def _causality(layer: Mix, batch: MicroBatch, width: int) -> Verdict:
    """In training mode, where a batch norm sees the future. Each run gets the same dropout."""
    length, first = batch.seq_len, _draw(batch, width)

    def run(inputs: Tensors) -> Tensor:
        with _seeded(batch.device):
            return _call(layer.train(), inputs).x

    expected, pairs = run(first), []
    for cut in (1, length // 3, length // 2 + 1, length - 1):
        other = _draw(batch, width)
        changed = {name: torch.cat([first[name][:, :cut], other[name][:, cut:]], dim=1) for name in first}
        pairs.append((run(changed)[:, :cut], expected[:, :cut]))
    return _verdict(pairs, batch.dtype, "an output depends on later tokens")


@torch.no_grad()
def _isolation(layer: Mix, batch: MicroBatch, width: int) -> Verdict:
    """Each document of a packed row must give the same outputs at the start of another row."""
    length, packed = batch.seq_len, _draw(batch, width)
    edges = [0, length // 3, length // 3 + 1, length // 2 + 1, length]
    for edge in edges[1:]:
        packed["doc_ids"][0, edge:] += 1
    together, pairs = _call(layer.eval(), packed).x, []
    for start, end in pairwise(edges):
        moved, size = _draw(batch, width), end - start
        for name in ("x", "tokens"):
            moved[name][1, :size] = packed[name][0, start:end]
        moved["doc_ids"][1, size:] = 1
        pairs.append((together[0, start:end], _call(layer, moved).x[1, :size]))
    return _verdict(pairs, batch.dtype, "an output depends on another document")


@torch.no_grad()
def _decoding(layer: Mix, batch: MicroBatch, width: int) -> Verdict:
    """A prompt in three chunks, and then single tokens. One row is padded, as the shorter prompt is."""
    length, inputs = batch.seq_len, _draw(batch, width)
    inputs["doc_ids"][0, length // 4 :] = 1
    state = layer.eval().module.new_state(batch.rows, length, batch.device, batch.dtype)
    whole, pairs = _call(layer, inputs).x, []
    for start, end in pairwise([0, 1, length // 2, *range(length - DECODED_TOKENS, length + 1)]):
        chunk = {name: tensor[:, start:end].contiguous() for name, tensor in inputs.items()}
        if end - start == 1:
            del chunk["doc_ids"]
        pairs.append((_call(layer, chunk, state).x, whole[:, start:end]))
    return _verdict(pairs, batch.dtype, "decoding differs from the full forward pass")


def _gradients(layer: Mix, batch: MicroBatch, width: int) -> Verdict:
    inputs = _draw(batch, width) | {"x": batch.activation(width), "doc_ids": batch.doc_ids()}
    named = {name.removeprefix("module."): p for name, p in layer.named_parameters() if p.requires_grad}
    leaves = {"its input": inputs["x"], **named}
    output = _call(layer.train(), inputs)
    loss = (output.x * batch.noise(width)).sum() + getattr(output.stats, "aux_loss", 0)
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    lacking = [
        name for name, g in zip(leaves, gradients, strict=True) if not (g.any() and g.isfinite().all())
    ]
    return {}, f"the gradient is zero or not finite for {', '.join(lacking)}" if lacking else ""


TESTS: dict[str, Callable[[Mix, MicroBatch, int], Verdict]] = {
    "causality": _causality,
    "isolation": _isolation,
    "decoding": _decoding,
    "gradients": _gradients,
}


def _layer_case(
    name: str, backends: tuple[str, ...], layer_on: Callable[[str], Mix], width: int, batch: MicroBatch
) -> Case:
    """For the kernels that a mixer runs around its op, and for how it calls that op."""
    weights = dict(layer_on("torch").module.named_parameters())

    def run(t: Tensors, backend: str) -> Tensor:
        layer, parameters = layer_on(backend).eval(), {f"module.{key}": t[key] for key in weights}
        return _call(lambda *arguments: functional_call(layer, parameters, arguments), t).x

    rows = _draw(batch, width) | {"x": batch.activation(width), "doc_ids": batch.doc_ids()}
    widens = batch.dtype != torch.float32  # a user's mixer need not take fp64
    return Case(name, backends, run, rows, weights, batch.noise(width), widens=widens)


def _check_layer(case: Case, batch: MicroBatch) -> Iterator[Result]:
    """Where rounding changes a choice, such as a router's, no backend can match a wider reference."""
    results = check_case(case, batch)
    if (on_torch := next(results)).status == "mismatch" and case.widens:
        note = f"the reference, since fp32 differs by {max(on_torch.errors.values()):.1e}"
        results = check_case(replace(case, widens=False), batch)
        on_torch = next(results)
        on_torch = on_torch._replace(note=on_torch.note or note)
    yield on_torch
    yield from results
