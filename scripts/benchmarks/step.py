"""One micro-batch of a whole model, forward and backward, exactly as training runs it."""

from functools import partial

import torch

from benchmarks.harness import BASE_MODEL, DEVICE, MODEL_TOLERANCE, ROWS, SEQ_LEN, Workload
from hydralm.common.comparison import assert_close
from hydralm.common.cuda_graphs import CUDAGraphRunner
from hydralm.config.defaults import Plan, with_defaults
from hydralm.config.overrides import load_config
from hydralm.data import Batch
from hydralm.model.config import KernelConfig
from hydralm.model.forward_only import forward_only
from hydralm.model.regions import checkpoint_activations, compile_model
from hydralm.model.stack import HydraLM, meta_model
from hydralm.parallel.world import World
from hydralm.training.accumulation import GradientAccumulator
from hydralm.training.batches import micro_batches

CHECKED_TOKENS = 256  # the fallbacks are too slow and too large for the whole micro-batch


def step(*overrides: str) -> Workload:
    """Takes the overrides of `train`. A smaller `train.micro_batch_size` accumulates gradients."""
    config = load_config([f"train.batch_size={ROWS}", f"train.seq_len={SEQ_LEN}", *overrides])
    config = with_defaults(config, DEVICE)
    plan = Plan.of(config)

    def build(kernels: KernelConfig) -> HydraLM:
        model = meta_model(config.model, kernels, DEVICE)
        model.initialise(DEVICE, config.seed)
        return model

    model = build(config.kernels)
    compile_model(model, config.compile.mode)
    checkpoint_activations(model, config.train.recompute)
    tokens, targets = torch.randint(config.model.vocab_size, (2, plan.batch_size, plan.seq_len))
    batch = Batch(tokens, targets, torch.zeros_like(tokens, dtype=torch.int32), 0)
    parts = micro_batches(batch, plan.micro_batch_size, DEVICE)
    accumulator = GradientAccumulator(
        model, World(DEVICE), CUDAGraphRunner(enabled=False)
    )  # timing captures it

    @torch.no_grad()
    def check() -> None:
        fallback = build(load_config(["kernels=torch"]).kernels)
        # No token sees the future, so a prefix has the same streams alone as in the whole micro-batch.
        expected = fallback.trunk(parts[0].tokens[:, :CHECKED_TOKENS]).streams
        with forward_only():
            got = model.trunk(parts[0].tokens, parts[0].doc_ids).streams[:, :CHECKED_TOKENS]
        assert_close(got, expected, MODEL_TOLERANCE, "streams")

    return Workload(lambda: accumulator.run(parts), check, graphed=config.compile.cuda_graphs)


CASES = {"step_base": partial(step, *BASE_MODEL), "step_hydra_base": partial(step, "model=hydra_base")}
