"""One token of step_base's model at batch 1, with sampling and the token's way to the host."""

import functools

import torch

from benchmarks.harness import BASE_MODEL, DEVICE, MODEL_TOLERANCE, Workload
from hydralm.common.comparison import assert_close
from hydralm.config.overrides import load_config
from hydralm.inference.decoder import Decoder
from hydralm.inference.loading import build_model
from hydralm.inference.sampling import Sampling
from hydralm.model.config import KernelConfig, ModelConfig
from hydralm.model.stack import HydraLM, meta_model

PROMPT_TOKENS, MAX_TOKENS = 512, 512
CHECKED_STEPS = 8
SAMPLING = Sampling(temperature=0.8, top_k=50, top_p=0.95, seed=0)


def _model(config: ModelConfig, kernels: KernelConfig) -> HydraLM:
    """Seeded random weights, as `hydralm.load` would hold them."""
    untrained = meta_model(config, kernels, DEVICE)
    untrained.initialise(DEVICE, seed=0)
    return build_model(config, untrained.state_dict(), DEVICE, kernels)


def generate(*overrides: str, compile: bool = True) -> Workload:
    config = load_config([*BASE_MODEL, *overrides])
    fallbacks = load_config(["kernels=torch"]).kernels
    model, reference = _model(config.model, config.kernels), _model(config.model, fallbacks)
    prompt = torch.randint(config.model.vocab_size, (PROMPT_TOKENS,)).tolist()

    def new_decoder(model: HydraLM) -> Decoder:
        return Decoder(model, [prompt], MAX_TOKENS, SAMPLING, compile=compile)

    def check() -> None:
        decoder = new_decoder(model)
        steps = [(decoder.step()[0], decoder.logits.clone()) for _ in range(CHECKED_STEPS)]
        tokens, logits = zip(*steps, strict=True)
        text = torch.tensor([[*prompt, *tokens[:-1]]], device=reference.device)
        expected = reference(text, state=reference.new_state(*text.shape))[0, -CHECKED_STEPS:]
        assert_close(torch.cat(logits), expected, MODEL_TOLERANCE, "logits")

    ours, fallback = new_decoder(model), new_decoder(reference)
    for decoder in (ours, fallback):
        decoder.step()  # reads the prompt
    # A decoder replays a CUDA graph of its own.
    return Workload(ours.step, check, fallback=fallback.step, graphed=False)


CASES = {
    "generate_base": generate,
    "generate_base_bf16_experts": functools.partial(generate, "model.moe.weights=bf16"),
    "generate_base_uncompiled": functools.partial(generate, compile=False),
}
