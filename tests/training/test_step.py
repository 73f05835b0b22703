import math

import pytest
import torch

from hydralm.config.defaults import with_defaults
from hydralm.data import IGNORE_INDEX
from hydralm.kernels.documents import PADDING_ID
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.regions import compile_model
from hydralm.model.roles import roles_of
from hydralm.model.router import Router
from hydralm.parallel.world import World
from hydralm.training.batches import micro_batches
from hydralm.training.metrics import MetricsLog, Throughput
from hydralm.training.schedule import rates_at
from hydralm.training.trainer import Trainer
from tests.support.models import build, random_batch, tiny_config
from tests.support.numerics import DEVICE, assert_close, relative_error


def make_trainer(*overrides, dtype=torch.float32):
    config = tiny_config("train.seq_len=24", "train.batch_size=5", "train.steps=100", *overrides)
    return Trainer(build(config, dtype), with_defaults(config, DEVICE), World(DEVICE))


def host_batch(seed=0):
    batch = random_batch(5, 24, seed, device="cpu")
    batch.targets[0, 5:] = IGNORE_INDEX  # so that rows weigh differently
    return batch


def accumulate(size, *overrides):
    trainer = make_trainer("model.moe.balance=aux_loss", *overrides)
    trainer.accumulator.run(micro_batches(host_batch(), size, DEVICE))
    return {name: p.grad for name, p in trainer.model.named_parameters()}, trainer.accumulator


def snapshot(trainer):
    return {name: tensor.clone() for name, tensor in trainer.state().items()}


@pytest.mark.parametrize("rule", ["carry", "total"])
def test_uneven_micro_batches_give_the_same_gradient_while_the_clip_acts(rule):
    clipped = ["model.m2rnn.clip=1e-4", f"model.m2rnn.clip_rule={rule}"]
    (whole, whole_totals), (split, split_totals) = accumulate(5, *clipped), accumulate(2, *clipped)
    for name, grad in whole.items():
        assert_close(split[name], grad, 1e-4, name)
    loads = [
        [stats.load.tolist() for stats in totals.stats.values()] for totals in (split_totals, whole_totals)
    ]
    assert loads[0] == loads[1] and sum(loads[0][0]) == 2 * 5 * 24
    assert split_totals.tokens == 4 * 24 + 5

    unclipped, _ = accumulate(5, "model.m2rnn.clip=null")
    name = "layers.2.mixer.module.state_weight"
    assert relative_error(whole[name], unclipped[name]) > 0.05


@pytest.mark.parametrize("size", [5, 2])
def test_masks_and_padding_leave_the_auxiliary_loss_a_mean_over_the_real_tokens(size):
    overrides = ["model.pattern=*E", "model.moe.balance=aux_loss", "model.moe.aux_weight=1", "data=parity"]
    trainer, model, batch = make_trainer(*overrides), build(tiny_config(*overrides)), host_batch()
    lengths = [5, 24, 11, 24, 17]
    batch.targets[:, :4] = IGNORE_INDEX
    for row, length in enumerate(lengths):
        batch.targets[row, length:], batch.doc_ids[row, length:] = IGNORE_INDEX, PADDING_ID
    scored = (batch.targets != IGNORE_INDEX).sum()
    rows = [model.loss(*(t[None, i, :n].to(DEVICE) for t in batch[:3])) for i, n in enumerate(lengths)]
    aux_loss = sum(routing.aux_loss for _, (routing,) in rows) / sum(lengths)
    (sum(loss for loss, _ in rows) / scored + aux_loss).backward()

    trainer.accumulator.run(micro_batches(batch, size, DEVICE))
    for name, parameter in trainer.model.named_parameters():
        assert_close(parameter.grad / scored, model.get_parameter(name).grad, 1e-4, name)
    (stats,) = trainer.accumulator.stats.values()
    assert torch.equal(stats.load, sum(routing.load for _, (routing,) in rows))
    assert_close(stats.entropy, sum(routing.entropy for _, (routing,) in rows), 1e-5)
    assert_close(stats.aux_loss / scored, aux_loss, 1e-5)


def test_a_step_is_adamw_on_the_clipped_mean_gradient():
    overrides = [
        "~optim",
        "model.pattern=*-",
        "optim.clip_norm=0.1",
        "optim.warmup_steps=0",
        "optim.eps=1e-6",
    ]
    trainer, model = make_trainer(*overrides), build(tiny_config(*overrides))
    matrices = [p for name, p in model.named_parameters() if p.dim() == 2 and "log_alpha" not in name]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0}]
    plain = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-6)
    for seed in range(3):
        batch = host_batch(seed)
        values = trainer.step(batch)
        plain.zero_grad()
        logits = model(batch.tokens.to(DEVICE), batch.doc_ids.to(DEVICE))
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten().to(DEVICE))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for group in plain.param_groups:
            group["lr"] = values["lr"]
        plain.step()
        assert norm > 0.1
        assert_close(values["loss"], loss, 1e-5)
        assert_close(values["grad_norm"], norm, 1e-4)
    for (name, got), expected in zip(trainer.model.named_parameters(), model.parameters(), strict=True):
        assert_close(got, expected, 1e-4, name)


@pytest.mark.parametrize("optim", ["adamw", "muon"])
def test_a_non_finite_gradient_changes_nothing(optim):
    tables = "model.attention.value_embedding=true", "optim.roles.table.weight_decay=1"
    trainer = make_trainer(f"optim={optim}", "compile.cuda_graphs=false", *tables)
    assert not trainer.step(host_batch())["skipped"]
    before = snapshot(trainer)
    trainer.model.head.weight.register_hook(lambda grad: grad * math.inf)
    assert trainer.step(host_batch(1))["skipped"]
    torch.testing.assert_close(trainer.state(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", {1: 0.1, 10: 1.0, 55: 0.55, 100: 0.1}),
        ("wsd", {1: 0.1, 10: 1.0, 80: 1.0, 90: 0.55, 100: 0.1}),
    ],
)
def test_schedules(schedule, expected):
    trainer = make_trainer("~optim", "model.pattern=-", "optim.lr=1", f"optim.schedule={schedule}")
    for step, lr in expected.items():
        assert rates_at(step, trainer.config.optim, trainer.plan).lr == pytest.approx(lr)


def test_muons_momentum_warms_up_and_its_decay_falls_to_zero():
    trainer = make_trainer("model.pattern=-", "optim.muon.momentum_warmup_steps=50", "optim.momentum=0.95")
    rates = [rates_at(step, trainer.config.optim, trainer.plan) for step in (25, 50, 100)]
    assert [each.momentum for each in rates] == pytest.approx([0.9, 0.95, 0.95])
    assert [each.decay_scale for each in rates] == pytest.approx([0.8536, 0.5, 0], abs=1e-4)


@pytest.mark.parametrize("tables", ["adamw", "rmsprop"])
def test_each_role_moves_at_its_multiple_of_the_one_rate(tables):
    multiples = {"embedding": 7, "table": 5, "head": 3, "router": 0.5, "streams": 4, "small": 2}
    roles = [f"optim.roles.{kind}.lr={multiple}" for kind, multiple in multiples.items()]
    settings = "model.attention.value_embedding=true", "optim.weight_decay=0", f"optim.tables={tables}"
    trainer = make_trainer(*settings, *roles, "model.streams.kind=dynamic")
    before = snapshot(trainer)
    lr = trainer.step(host_batch())["lr"]
    moved = {}
    for name, role in roles_of(trainer.model).items():
        if role.kind != "matrix":  # Adam's first step is the gradient's sign
            step = (trainer.state()[f"model.{name}"] - before[f"model.{name}"]).abs() / lr
            if (role.kind, tables) == ("table", "rmsprop"):
                step = step.square().mean(1).sqrt()
            moved[role.kind] = max(step.max().item(), moved.get(role.kind, 0))
    assert moved == pytest.approx(multiples, rel=1e-2)


def test_the_tables_optimizer_does_not_change_the_gradients_norm():
    def norm(tables):
        trainer = make_trainer("model.embedding={ngram_orders:[2],ngram_rows:97}", f"optim.tables={tables}")
        return trainer.step(host_batch())["grad_norm"]

    assert_close(norm("rmsprop"), norm("adamw"), 1e-5)


def test_router_biases_move_once_a_step_whatever_the_micro_batches():
    trainer = make_trainer("train.micro_batch_size=1")
    trainer.step(host_batch())
    for router in trainer.model.modules_of(Router):
        assert router.bias.abs().max().item() == pytest.approx(1e-3)


def test_a_step_seeds_the_devices_generator_by_its_number():
    def draws(seed):
        trainer = make_trainer("model.pattern=-", "compile.cuda_graphs=false", f"seed={seed}")
        for _ in range(2):
            trainer.step(host_batch())
            yield torch.rand((), device=DEVICE).item()

    assert list(draws(0)) == list(draws(0))
    assert len({*draws(0), *draws(1)}) == 4


def test_quantisation_begins_at_its_step():
    delayed = make_trainer("model.pattern=E", "model.moe.quantise_from_step=2")
    never = make_trainer("model.pattern=E", "model.moe.weights=bf16")
    gaps = [abs(delayed.step(host_batch(s))["loss"] - never.step(host_batch(s))["loss"]) for s in range(3)]
    assert max(gaps[:2]) < 2e-6 < gaps[2]
    assert delayed.model.modules_of(ExpertBank)[0].quantised


@pytest.mark.gpu
@pytest.mark.parametrize("optim", ["adamw", "muon"])
def test_graphed_steps_match_eager_ones_and_never_wait_for_the_gpu(optim, tmp_path):
    overrides = [f"optim={optim}", "train.micro_batch_size=3", "logger.health_every=1"]
    graphed = make_trainer(*overrides, dtype=torch.bfloat16)
    eager = make_trainer(*overrides, "compile.cuda_graphs=false", dtype=torch.bfloat16)
    compile_model(graphed.model, "regional")
    log = MetricsLog(tmp_path / "metrics.jsonl", graphed.clock, Throughput(1, 1, None))
    records = []
    log.listeners.append(records.append)
    for step in range(1, 7):
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
        try:
            graphed.clock.lap("time/data")
            log.add(step, graphed.step(host_batch(step)) | graphed.health(host_batch(step)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    log.flush()
    for record in records:
        expected = eager.step(host_batch(record["step"]))
        assert record["loss"] == pytest.approx(expected["loss"].item(), rel=2e-3)
        assert record["grad_norm"] == pytest.approx(expected["grad_norm"].item(), rel=3e-2)
    assert len(records) == 6


@pytest.mark.gpu
@pytest.mark.parametrize(
    "setting", ["optim=adamw", "optim=muon", "kernels.experts=torch", "model.moe.quantise_from_step=3"]
)
def test_replayed_updates_follow_the_schedule_and_refresh_the_experts(setting):
    overrides = ["model.pattern=E-", "model.streams.kind=none", setting]
    graphed = make_trainer(*overrides, dtype=torch.bfloat16)
    eager = make_trainer(*overrides, "compile.cuda_graphs=false", dtype=torch.bfloat16)
    before = snapshot(eager)
    for step in range(6):
        graphed.step(host_batch(step))
        eager.step(host_batch(step))
    for name, expected in eager.state().items():
        assert_close(graphed.state()[name] - before[name], expected - before[name], 2e-2, name)


@pytest.mark.gpu
def test_replayed_updates_refresh_a_copy_that_inference_made_between_steps():
    trainer = make_trainer(
        "model.pattern=E",
        "model.streams.kind=none",
        "model.width=128",
        "model.moe.width=128",
        dtype=torch.bfloat16,
    )
    (bank,) = trainer.model.modules_of(ExpertBank)
    trainer.step(host_batch())
    assert not bank.prepacked
    bank.prepare_inference(torch.bfloat16, slots=1)
    stale = bank.down_proj_fragments.clone()
    for step in range(3):
        trainer.step(host_batch(step))
    replayed = bank.down_proj_fragments.clone()
    bank.repack()
    assert torch.equal(replayed, bank.down_proj_fragments) and not torch.equal(replayed, stale)


@pytest.mark.gpu
def test_replayed_health_readings_follow_the_batch_the_weights_and_the_start_of_quantising():
    overrides = ["model.pattern=RE", "model.streams.kind=dynamic", "model.moe.quantise_from_step=3"]
    trainer = make_trainer(*overrides, "optim.warmup_steps=0", dtype=torch.bfloat16)
    replayed, expected = [], []
    for step in range(1, 7):
        trainer.step(host_batch(step))
        replayed.append(trainer.health(host_batch(step)))
        (part,) = micro_batches(host_batch(step), 5, DEVICE)
        expected.append(trainer.measure_health(part.tokens, part.doc_ids))
    torch.testing.assert_close(replayed, expected, rtol=1e-6, atol=0)
    assert ["mxfp4/error" in reading for reading in replayed] == [False] * 2 + [True] * 4
    assert len({reading["streams/similarity"].item() for reading in replayed}) == 6
