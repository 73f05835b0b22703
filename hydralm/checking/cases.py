"""Random operands for each op that a model uses, in the shapes of one of its micro-batches."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm import ops
from hydralm.kernels.attention import document_attention, masked_attention
from hydralm.kernels.documents import document_starts
from hydralm.model.config import ModelConfig
from hydralm.model.mixers.mamba3 import Mamba3
from hydralm.model.registry import MIXERS

Tensors = Mapping[str, Tensor]

DOCUMENTS_A_ROW = 4
DECODED_TOKENS = 4


@dataclass(frozen=True)
class Case:
    """The gradient of every tensor that requires one is checked, given `d_output`."""

    name: str
    gpu_backends: tuple[str, ...]
    run: Callable[[Tensors, str], Tensor]  # on all the tensors, and a backend
    rows: Tensors  # the result has their first axis too, or is a sum over it
    weights: Tensors = field(default_factory=dict)
    d_output: Tensor | None = None
    exact: bool = False  # every backend must give the same bytes


@dataclass(frozen=True)
class MicroBatch:
    rows: int
    seq_len: int
    device: torch.device
    dtype: torch.dtype

    def noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(self.rows, self.seq_len, *shape, device=self.device, dtype=dtype or self.dtype)

    def activation(self, *shape: int) -> Tensor:
        return self.noise(*shape).requires_grad_()

    def weight(self, *shape: int, std: float, mean: float = 0.0) -> Tensor:
        return torch.normal(mean, std, shape, device=self.device).requires_grad_()

    def doc_ids(self) -> Tensor:
        starts = torch.rand(self.rows, self.seq_len, device=self.device) < DOCUMENTS_A_ROW / self.seq_len
        return starts.cumsum(1).int()


def cases_of(config: ModelConfig, batch: MicroBatch) -> Iterator[Case]:
    """One at a time, since each holds its operands."""
    if config.streams.kind != "none":
        yield from _mhc(config, batch)
    for letter, cases in (("M", _mamba3), ("R", _m2rnn), ("*", _attention), ("E", _experts)):
        if letter in config.pattern:
            yield from cases(config, batch)
    yield from _loss(config, batch)


def _mhc(config: ModelConfig, batch: MicroBatch) -> Iterator[Case]:
    n, width, iterations = config.streams.n, config.width, config.streams.iterations
    dynamic = config.streams.kind == "dynamic"
    gains = {"gain": batch.weight(width, std=0.1, mean=1.0)}
    if config.norm == "layernorm":
        gains["bias"] = batch.weight(width, std=0.1)

    def norm(t: Tensors) -> ops.Normalization:
        return ops.Normalization(t["gain"], t.get("bias"), 1e-5)

    def projection(t: Tensors) -> ops.Projection:
        return ops.Projection(t["fn"], t["base"], t["scale"])

    def mixing(logits: int, scales: int) -> Tensors:
        weights = {"log_alpha": torch.eye(n, device=batch.device)}
        if dynamic:
            fn, base = batch.weight(logits, n * width, std=(n * width) ** -0.5), batch.weight(logits, std=0.5)
            weights = {"fn": fn, "base": base, "scale": batch.weight(scales, std=0.1, mean=1.0)}
        # A lone stream has no mixture to learn, and those gradients would be rounding error alone.
        return {name: weight.requires_grad_(n > 1) for name, weight in weights.items()}

    def sublayer(t: Tensors, backend: str) -> Tensor:
        read: Callable[..., tuple[Tensor, ops.Carry]] = (
            ops.mhc_dynamic_read if dynamic else ops.mhc_static_read
        )
        weights = projection(t) if dynamic else t["log_alpha"]
        normed, carry = read(t["streams"], weights, norm(t), iterations=iterations, backend=backend)
        return ops.mhc_write(carry, normed, backend=backend)

    def collapse(t: Tensors, backend: str) -> Tensor:
        return ops.mhc_collapse(t["streams"], projection(t) if dynamic else None, norm(t), backend=backend)

    rows = {"streams": batch.activation(n, width)}
    # Under pure noise, the gradient of a few mixing weights can cancel to almost nothing by chance.
    d_streams = rows["streams"].detach() + batch.noise(n, width)
    backends = ("triton", "cuda") if dynamic else ("triton",)
    yield Case("mhc", backends, sublayer, rows, {**gains, **mixing(n * (n + 2), 3)}, d_streams)
    weights = {**gains, **(mixing(n, 1) if dynamic else {})}
    yield Case("mhc collapse", backends, collapse, rows, weights, d_streams[:, :, 0].contiguous())


def _mamba3(config: ModelConfig, batch: MicroBatch) -> Iterator[Case]:
    with torch.device("meta"):
        layer = Mamba3(config.width, config.mamba)
    heads, rank, head_dim, state_size = layer.heads, layer.rank, layer.head_dim, layer.state_size
    dt = F.softplus(batch.noise(heads, dtype=torch.float32) - 4)
    rows = {
        **{name: batch.activation(rank, layer.groups, state_size) for name in ("q", "k")},
        **{name: batch.activation(heads, head_dim) for name in ("v", "z")},
        "adt": (-dt * (0.5 + torch.rand_like(dt))).requires_grad_(),
        "dt": dt.requires_grad_(),
        "trap": batch.activation(heads),
        "angles": batch.activation(1, layer.angles),
        "doc_ids": batch.doc_ids(),
    }
    shapes = {"skip": (heads,), **dict.fromkeys(("q_bias", "k_bias"), (heads, rank, state_size))}
    if rank > 1:
        shapes |= dict.fromkeys(("v_up", "z_up", "down"), (heads, rank, head_dim))
    if config.mamba.output_norm:
        shapes["norm"] = (heads, head_dim)

    def run(t: Tensors, backend: str) -> Tensor:
        inputs = ops.Mamba3Inputs(*(t[name] for name in ops.Mamba3Inputs._fields))
        weights = ops.Mamba3Weights(**{name: t[name] for name in shapes})
        return ops.mamba3(inputs, weights, pairing=layer.pairing, doc_ids=t["doc_ids"], backend=backend)[0]

    weights = {name: batch.weight(*shape, std=0.3, mean=1.0) for name, shape in shapes.items()}
    yield Case("mamba3", ("triton",), run, rows, weights, batch.noise(heads, head_dim))
    yield _layer("M", ("triton",), config, batch)


def _m2rnn(config: ModelConfig, batch: MicroBatch) -> Iterator[Case]:
    layer = config.m2rnn
    heads, value_dim = layer.heads, layer.value_dim
    rows = {
        "q": batch.activation(layer.query_heads, layer.key_dim),
        "k": batch.activation(layer.key_heads, layer.key_dim),
        "v": batch.activation(heads, value_dim),
        "f": batch.noise(heads, dtype=torch.float32).sigmoid().requires_grad_(),
        "doc_ids": batch.doc_ids(),
    }

    def run(t: Tensors, backend: str) -> Tensor:
        operands = (t[name] for name in ("q", "k", "v", "f", "weight"))
        clipping = {"clip": layer.clip, "clip_rule": layer.clip_rule}
        return ops.m2rnn(*operands, doc_ids=t["doc_ids"], **clipping, backend=backend)[0]  # type: ignore[arg-type]

    weights = {"weight": batch.weight(heads, value_dim, value_dim, std=value_dim**-0.5)}
    yield Case("m2rnn", ("cuda",), run, rows, weights, batch.noise(heads, value_dim))
    yield _layer("R", ("cuda",), config, batch)


def _layer(letter: str, gpu_backends: tuple[str, ...], config: ModelConfig, batch: MicroBatch) -> Case:
    """A whole mixer at its initial weights, for the kernels that it runs around its op."""
    kind = MIXERS[letter]
    with batch.device:
        layers = {
            backend: kind.module(config.width, getattr(config, kind.name), backend=backend)
            for backend in ("torch", *gpu_backends)
        }
    weights = dict(layers["torch"].named_parameters())

    def run(t: Tensors, backend: str) -> Tensor:
        parameters = {name: t[name] for name in weights}
        return torch.func.functional_call(layers[backend], parameters, (t["x"], t["doc_ids"]))

    rows = {"x": batch.activation(config.width), "doc_ids": batch.doc_ids()}
    return Case(f"{kind.op} layer", gpu_backends, run, rows, weights, batch.noise(config.width))


def _attention(config: ModelConfig, batch: MicroBatch) -> Iterator[Case]:
    layer = config.attention
    heads = {"q": layer.heads, "k": layer.kv_heads, "v": layer.kv_heads}
    rows = {name: batch.activation(count, layer.head_dim) for name, count in heads.items()}

    def run(t: Tensors, backend: str) -> Tensor:
        q, k, v = (t[name].transpose(1, 2) for name in heads)
        if backend == "torch":
            return masked_attention(q, k, v, t["starts"], torch.arange(batch.seq_len, device=batch.device))
        if not q.is_cuda:
            raise ops.BackendError(f"needs a CUDA GPU, and the device is {q.device.type}")
        return document_attention(q, k, v, t["starts"])

    rows["starts"] = document_starts(batch.doc_ids(), rows["q"])
    d_output = batch.noise(layer.heads, layer.head_dim).transpose(1, 2)
    yield Case("attention", ("flex",), run, rows, d_output=d_output)


def _experts(config: ModelConfig, batch: MicroBatch) -> Iterator[Case]:
    moe, width = config.moe, config.width
    masters = {
        "gate_up": batch.weight(moe.experts, 2 * moe.width, width, std=width**-0.5),
        "down": batch.weight(moe.experts, width, moe.width, std=moe.width**-0.5),
    }
    packed = moe.weights != "bf16"
    stored = {
        name: ops.ExpertWeights(*ops.mxfp4_quantise(master, moe.scale_rule, backend="torch"))
        if packed
        else ops.ExpertWeights(master.detach().to(batch.dtype))
        for name, master in masters.items()
    }
    prepacked = functools.cache(lambda name: ops.prepack_experts(stored[name]))

    def routed(tokens: MicroBatch) -> Tensors:
        gates, expert_ids = tokens.noise(moe.experts, dtype=torch.float32).sigmoid().topk(moe.top_k)
        return {"x": tokens.activation(width), "gates": gates.requires_grad_(), "expert_ids": expert_ids}

    def run(t: Tensors, backend: str) -> Tensor:
        matrices = (prepacked(name) if backend == "cuda" else stored[name] for name in stored)
        gate_up, down = (
            each._replace(master=t.get(name)) for name, each in zip(stored, matrices, strict=True)
        )
        x, expert_ids, gates = (t[name].flatten(0, 1) for name in ("x", "expert_ids", "gates"))
        return ops.routed_experts(x, expert_ids, gates, gate_up, down, backend=backend).view(t["x"].shape)

    def quantise(t: Tensors, backend: str) -> Tensor:
        blocks, scales = ops.mxfp4_quantise(t["masters"], moe.scale_rule, backend=backend)
        return torch.cat([blocks.flatten(2), scales], dim=2)

    trained = {} if moe.weights == "mxfp4_frozen" else masters
    backends = ("triton", "cuda")
    yield Case("experts", backends, run, routed(batch), trained, batch.noise(width))
    decoded = MicroBatch(DECODED_TOKENS, 1, batch.device, batch.dtype)
    yield Case("experts decode", backends, run, routed(decoded))
    if packed:
        yield Case("mxfp4", ("triton",), quantise, {"masters": masters["gate_up"]}, exact=True)


def _loss(config: ModelConfig, batch: MicroBatch) -> Iterator[Case]:
    targets = torch.randint(config.vocab_size, (batch.rows, batch.seq_len), device=batch.device)
    rows = {"hidden": batch.activation(config.width), "targets": targets}
    weights = {"weight": batch.weight(config.vocab_size, config.width, std=config.width**-0.5)}

    def run(t: Tensors, backend: str) -> Tensor:
        return ops.head_cross_entropy(t["hidden"].flatten(0, 1), t["weight"], t["targets"].flatten(), backend)

    yield Case("loss", ("triton",), run, rows, weights, torch.ones((), device=batch.device))
