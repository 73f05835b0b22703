import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from hydralm.common.settings import SettingError
from hydralm.kernels import mhc
from hydralm.kernels.backend import BackendError
from hydralm.model.linear import Linear
from hydralm.model.norm import Norm
from hydralm.model.streams import (
    StreamRecomputation,
    StreamsConfig,
    expand_streams,
    make_collapse,
    make_hyper_connection,
    stream_health,
)
from tests.support.numerics import DEVICE, assert_close

KINDS = ["none", "static", "dynamic"]
WIDTH = 16


class Layer(nn.Module):
    def __init__(self, config, index, backend):
        super().__init__()
        self.junction = make_hyper_connection(WIDTH, config, Norm(WIDTH), backend=backend, index=index)
        self.linear = Linear(WIDTH, WIDTH)

    def forward(self, streams):
        normed, carry = self.junction.read(streams)
        update = self.linear(normed).tanh()
        return self.junction.write(carry, update), update.detach(), tuple(m.detach() for m in carry.maps)


class Stack(nn.Module):
    def __init__(self, config, depth, backend="auto"):
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(Layer(config, index, backend) for index in range(depth))
        self.collapse = make_collapse(WIDTH, config, Norm(WIDTH, "layernorm"), backend=backend)

    def forward(self, x):
        streams, self.maps, self.storages = expand_streams(x, self.config), [], []
        recomputation = StreamRecomputation(len(self.layers), enabled=self.config.recompute)
        for layer in self.layers:
            self.storages.append(StorageWeakRef(streams.untyped_storage()))
            with recomputation.entering(streams):
                streams, update, maps = layer(streams)
            recomputation.record(layer.junction.write, maps, update)
            self.maps.append(maps)
        self.health = stream_health(streams, self.maps)
        return self.collapse(streams)

    def streams_alive(self):
        gc.collect()  # Triton 3.8's interpreter leaves its operands in reference cycles
        return sum(not storage.expired() for storage in self.storages)


def test_kind_none_is_the_pre_norm_residual():
    stack, x = Stack(StreamsConfig("none", n=4), 2), torch.randn(2, 3, WIDTH)
    expected = x
    for layer in stack.layers:
        expected = expected + layer.linear(layer.junction.norm(expected)).tanh()
    assert_close(stack(x), stack.collapse.norm(expected), 1e-6)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
@pytest.mark.parametrize("n", [2, 4])
def test_streams_part_and_their_mixing_moves_within_50_steps(kind, n):
    stack = Stack(StreamsConfig(kind, n, sinkhorn_iterations=3), 2)
    optimizer = torch.optim.AdamW(stack.parameters(), lr=3e-3, weight_decay=0)
    x, target = 0.02 * torch.randn(2, 4, WIDTH), torch.randn(2, 4, WIDTH)
    stack(x)
    first_maps = stack.maps
    for _ in range(50):
        optimizer.zero_grad()
        (stack(x) - target).square().mean().backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in stack.parameters())
    assert stack.health.similarity < 0.999
    assert (
        max((now[-1] - then[-1]).abs().max() for now, then in zip(stack.maps, first_maps, strict=True)) > 5e-3
    )


@pytest.mark.parametrize("kind", KINDS)
def test_reset_sets_every_parameter_of_a_module_built_on_meta(kind):
    config = StreamsConfig(kind, 3)
    for make in (make_hyper_connection, make_collapse):
        torch.manual_seed(0)
        expected = make(WIDTH, config, Norm(WIDTH, "layernorm"))
        with torch.device("meta"):
            module = make(WIDTH, config, Norm(WIDTH, "layernorm"))
        for parameter in module.to_empty(device="cpu").parameters():
            nn.init.constant_(parameter, torch.nan)
        torch.manual_seed(0)
        module.reset_parameters()
        torch.testing.assert_close(module.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("kind", "backend", "compiled"),
    [*((kind, "torch", False) for kind in KINDS), ("static", "triton", False), ("dynamic", "triton", True)],
)
def test_recomputation_frees_the_streams_and_keeps_the_gradients(kind, backend, compiled):
    torch.compiler.reset()
    stack = Stack(StreamsConfig(kind, 2, sinkhorn_iterations=1), 5, backend).to(DEVICE)
    if compiled:
        for layer in stack.layers:
            layer.compile(fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager")
    x = torch.randn(1, 2, WIDTH, device=DEVICE, requires_grad=True)
    grads, alive = [], []
    for stack.config.recompute in (False, True):
        loss = stack(x).sin().sum()
        alive.append(stack.streams_alive())
        grads.append(torch.autograd.grad(loss, [x, *stack.parameters()]))
    assert alive == [5, 2]
    torch.testing.assert_close(grads[1], grads[0], rtol=0, atol=0)


def test_rebuilt_streams_are_freed_as_the_backward_pass_leaves_them(monkeypatch):
    stack = Stack(StreamsConfig("static", 2, recompute=True), 16)
    loss = stack(torch.randn(1, 2, WIDTH, requires_grad=True)).sin().sum()
    rebuilt, alive = [], []

    def watched_write(*args, write=mhc.write, **kwargs):
        streams = write(*args, **kwargs)
        rebuilt.append(StorageWeakRef(streams.untyped_storage()))
        alive.append(sum(not storage.expired() for storage in rebuilt))
        return streams

    monkeypatch.setattr(mhc, "write", watched_write)
    loss.backward()
    assert alive == [1, 2, 3] * 4


@pytest.mark.parametrize("kind", KINDS)
def test_layers_share_one_graph(kind):
    torch.compiler.reset()
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    stack = Stack(StreamsConfig(kind, 2, sinkhorn_iterations=1, recompute=True), 4)
    for layer in stack.layers:
        layer.compile(fullgraph=True, backend=count)
    stack(torch.randn(2, 3, WIDTH, requires_grad=True))
    assert len(graphs) == 1


def test_gain_is_the_largest_row_or_column_sum_of_the_stacked_matrices():
    combs = [torch.rand(2, 3, 4, 4) for _ in range(3)]
    product = combs[0] @ combs[1] @ combs[2]
    health = stream_health(torch.randn(2, 3, 4, 8), [(None, None, comb) for comb in combs])
    assert_close(health.gain, torch.maximum(product.sum(-1).max(), product.sum(-2).max()), 1e-6)


def test_similarity_is_the_mean_cosine_between_streams():
    streams = torch.tensor([[1.0, 0], [3, 0], [0, 2]]).expand(2, 5, 3, 2)
    health = stream_health(streams, [])
    assert health.similarity.item() == pytest.approx(1 / 3)
    assert health.gain == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_nothing_waits_for_the_gpu(kind):
    stack = Stack(StreamsConfig(kind, 2, sinkhorn_iterations=1, recompute=True), 5).cuda()
    x = torch.randn(1, 2, WIDTH, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stack(x).sin().sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("key", "value"), [("kind", "dinamic"), ("n", 0), ("n", 9), ("sinkhorn_iterations", 0)]
)
def test_bad_settings_are_named(key, value):
    with pytest.raises(SettingError, match=f"model.streams.{key}={value} must"):
        StreamsConfig(**{key: value}).check(WIDTH)


def test_an_unknown_backend_is_refused():
    junction = make_hyper_connection(WIDTH, StreamsConfig(), Norm(WIDTH), backend="tilelang")
    with pytest.raises(BackendError, match="auto, torch, triton"):
        junction.read(torch.randn(1, 1, 2, WIDTH))
