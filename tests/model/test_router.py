import pytest
import torch

from hydralm.model.mixers.moe import MoE, MoEConfig
from hydralm.model.router import Router
from tests.support.numerics import assert_close


def make_router(top_k=2, aux_weight=0.0, bias_rate=0.0):
    return Router(16, 8, top_k, aux_weight=aux_weight, bias_rate=bias_rate)


def skewed_tokens():
    return torch.randn(4, 64, 16) + 2 * torch.randn(16)


def worst_load(routing):
    return (routing.load.max() / routing.load.mean()).item()


def test_no_token_is_dropped_even_when_all_want_one_expert():
    router = make_router()
    router.bias[3] = 10
    expert_ids, gates, routing = router(torch.randn(2, 9, 16))
    assert (expert_ids == 3).any(-1).all()
    assert routing.load[3] == 18 and routing.load.sum() == 36
    assert_close(gates.sum(-1), torch.ones(2, 9), 1e-6)


def test_the_bias_picks_experts_but_does_not_weigh_them():
    router, x = make_router(), torch.randn(1, 5, 16)
    router.bias[:2] = torch.tensor([10.0, 20.0])
    expert_ids, gates, _ = router(x)
    scores = (x @ router.weight.T).sigmoid().gather(-1, expert_ids)
    assert_close(gates, scores / scores.sum(-1, keepdim=True), 1e-6)


def test_a_top_1_router_still_learns():
    router = make_router(top_k=1)
    router(torch.randn(2, 9, 16))[1].sum().backward()
    assert router.weight.grad.abs().max() > 1e-3


@pytest.mark.parametrize(("top_k", "aux_weight"), [(1, 0.0), (3, 0.0), (3, 0.1)])
def test_compiling_changes_neither_choices_nor_gradients(top_k, aux_weight):
    router, x = make_router(top_k, aux_weight), torch.randn(2, 9, 16, requires_grad=True)
    router.bias.normal_(std=0.1)
    worth, results = torch.randn(8), []
    torch.compiler.reset()
    for run in (router, torch.compile(router, backend="aot_eager", fullgraph=True)):
        expert_ids, gates, routing = run(x)
        loss = (gates * worth[expert_ids]).sum() + routing.aux_loss
        results.append(
            [expert_ids.sort().values.float(), loss, *torch.autograd.grad(loss, [x, router.weight])]
        )
    for expected, got in zip(*results, strict=True):
        assert_close(got, expected, 1e-5)


def test_the_bias_balances_the_load():
    router, x = make_router(bias_rate=0.01), skewed_tokens()
    assert worst_load(router(x)[2]) > 2
    for _ in range(100):
        router.rebalance(router(x)[2].load)
    assert worst_load(router(x)[2]) < 1.3


def test_the_auxiliary_loss_balances_the_load():
    router, x = make_router(aux_weight=1.0), skewed_tokens()
    optimizer = torch.optim.Adam(router.parameters(), 0.005)
    assert worst_load(router(x)[2]) > 2
    for _ in range(100):
        optimizer.zero_grad()
        router(x)[2].aux_loss.backward()
        optimizer.step()
    assert worst_load(router(x)[2]) < 1.4


def test_a_uniform_router_pays_the_weight_once_a_token():
    router = make_router(aux_weight=0.01)
    torch.nn.init.zeros_(router.weight)
    assert router(torch.randn(3, 10, 16))[2].aux_loss.item() == pytest.approx(0.01 * 30)


def test_the_layer_is_the_gated_experts_plus_the_shared_one():
    layer, x = MoE(16, MoEConfig(experts=4, width=8, shared_width=8, weights="bf16")), torch.randn(2, 5, 16)
    expert_ids, gates, _ = layer.router(x)
    both = torch.einsum("btkod,btd->btko", layer.experts.gate_up_proj[expert_ids], x)
    hidden = torch.nn.functional.silu(both[..., ::2]) * both[..., 1::2]
    routed = torch.einsum("btkdo,btko,btk->btd", layer.experts.down_proj[expert_ids], hidden, gates)
    assert_close(layer(x)[0], routed + layer.shared(x), 1e-5)
