"""One micro-batch of hydra_base, forward and backward, exactly as training runs it."""

import torch

from benchmarks.harness import MODEL_TOLERANCE, Workload, require_close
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

ROWS, SEQ_LEN = 4, 4096
CHECKED_TOKENS = 256  # the fallbacks are too slow and too large for the whole micro-batch


def step(*overrides: str) -> Workload:
    """Takes the overrides of `train`. With a smaller `train.micro_batch_size`, it takes several passes."""
    device = torch.device("cuda")
    config = load_config(
        ["model=hydra_base", f"train.batch_size={ROWS}", f"train.seq_len={SEQ_LEN}", *overrides]
    )
    config = with_defaults(config, device)
    plan = Plan.of(config)

    def build(kernels: KernelConfig) -> HydraLM:
        model = meta_model(config.model, kernels, device)
        model.initialise(device, config.seed)
        return model

    model = build(config.kernels)
    compile_model(model, config.compile.mode)
    checkpoint_activations(model, config.train.recompute)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    tokens, targets = torch.randint(config.model.vocab_size, (2, plan.batch_size, plan.seq_len))
    batch = Batch(tokens, targets, torch.zeros_like(tokens, dtype=torch.int32), 0)
    parts = micro_batches(batch, plan.micro_batch_size, device)
    world = World(device)
    accumulator = GradientAccumulator(model, world, CUDAGraphRunner(enabled=False))  # the harness captures it

    @torch.no_grad()
    def check() -> None:
        fallback = build(load_config(["kernels=torch"]).kernels)
        # No token sees the future, so a prefix has the same streams alone as in the whole micro-batch.
        expected = fallback.trunk(parts[0].tokens[:, :CHECKED_TOKENS]).streams
        with forward_only():
            got = model.trunk(parts[0].tokens, parts[0].doc_ids).streams[:, :CHECKED_TOKENS]
        require_close({"streams": got}, {"streams": expected}, MODEL_TOLERANCE)

    return Workload(lambda: accumulator.run(parts), check, graphed=config.compile.cuda_graphs)


CASES = {"step_base": step}
