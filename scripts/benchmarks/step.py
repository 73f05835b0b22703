"""One micro-batch of hydra_base, forward and backward, exactly as training runs it."""

import copy
from collections.abc import Sequence

import torch

from benchmarks.harness import Workload, require_close
from hydralm.config.defaults import fill_defaults
from hydralm.config.overrides import load_config
from hydralm.config.schema import RunConfig
from hydralm.model.config import KernelConfig
from hydralm.model.regions import compile_model, recompute_regions
from hydralm.model.stack import HydraLM, meta_model
from hydralm.parallel.world import World
from hydralm.training.passes import Accumulator, MicroBatch, forward_only

ROWS, SEQ_LEN = 4, 4096
CHECKED_TOKENS = 256  # the fallbacks are too slow and too large for the whole micro-batch
# Both sides round to bf16 in each of 32 sublayers, and a near tie may route a token another way.
MODEL_TOLERANCE = 5e-2


def _model(config: RunConfig, device: torch.device) -> HydraLM:
    model = meta_model(config.model, config.kernels, device)
    model.initialise(device, config.seed)
    return model


def step(overrides: Sequence[str] = ()) -> Workload:
    device = torch.device("cuda")
    config = load_config(["model=hydra_base", *overrides])
    fill_defaults(config, device)
    model = _model(config, device)
    compile_model(model, config.compile.mode)
    recompute_regions(model, config.train.recompute)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    tokens, targets = torch.randint(config.model.vocab_size, (2, ROWS, SEQ_LEN), device=device)
    part = MicroBatch(tokens, targets, torch.zeros_like(tokens, dtype=torch.int32))
    accumulator = Accumulator(model, World(device), cuda_graphs=False)  # the harness captures it

    @torch.no_grad()
    def check() -> None:
        fallback = copy.deepcopy(config)
        fallback.kernels = KernelConfig(**dict.fromkeys(vars(config.kernels), "torch"))
        # No token sees the future, so a prefix has the same streams alone as in the whole micro-batch.
        expected = _model(fallback, device).trunk(tokens[:, :CHECKED_TOKENS]).streams
        with forward_only():
            got = model.trunk(tokens, part.doc_ids).streams[:, :CHECKED_TOKENS]
        require_close({"streams": got}, {"streams": expected}, MODEL_TOLERANCE)

    return Workload(lambda: accumulator.run([part]), check, graphed=config.compile.cuda_graphs)


CASES = {"step_base": step, "step_base_recomputed_streams": lambda: step(["model.streams.recompute=true"])}
