"""From a run or an export to a model that is ready for inference."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from hydralm.common.errors import UserError
from hydralm.common.settings import require
from hydralm.config.defaults import pick_device
from hydralm.data import Tokenizer
from hydralm.model.config import KernelConfig, ModelConfig
from hydralm.model.roles import roles_of
from hydralm.model.stack import HydraLM, meta_model
from hydralm.model.streams.hyper_connection import DynamicHyperConnection, LearnedCollapse
from hydralm.runs.source import open_source


def load(
    path: str | Path, device: str | torch.device = "auto", *, kernels: KernelConfig | None = None
) -> tuple[HydraLM, Tokenizer]:
    """The model and the tokenizer of a run, a checkpoint or an export.

    The model is for inference: it has no fp32 masters and takes no gradients. `device` sets its
    precision, so load it again to move it. To train it further, use `init_from`.
    """
    device = resolve_device(device)
    source = open_source(path)
    return build_model(source.config, source.read_weights(), device, kernels), source.tokenizer


def resolve_device(requested: str | torch.device) -> torch.device:
    if requested == "auto":
        return pick_device("auto")
    kind, _, index = str(requested).partition(":")
    known = kind in ("cpu", "cuda") and (not index or index.isdecimal())
    require(known, "device", requested, "must be auto, cpu, cuda or cuda:N")
    default = pick_device(kind)
    if kind == "cpu" or not index:
        return default
    count = torch.cuda.device_count()
    require(int(index) < count, "device", requested, f"does not exist: the last GPU is cuda:{count - 1}")
    return torch.device(requested)


def build_model(
    config: ModelConfig,
    weights: Mapping[str, Tensor],
    device: torch.device,
    kernels: KernelConfig | None = None,
) -> HydraLM:
    """A model that gives the logits which these weights gave in training."""
    weights = with_packed_experts(weights, config, device)
    # A CPU has no kernel that reads MXFP4. Dense banks decode it once, and not for every token.
    packed = "mxfp4_frozen" if device.type == "cuda" else "bf16"
    config = config.with_experts(lambda experts: {"weights": "bf16" if experts.weights == "bf16" else packed})
    model = meta_model(config, kernels or KernelConfig(), device).requires_grad_(False).eval()
    _round_matrices(model, device)
    model.to_empty(device=device)
    _reset_unsaved_buffers(model)
    try:
        problems = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise UserError(
            f"The weights do not fit their config: {str(error).splitlines()[1].strip()}"
        ) from None
    for problem, names in (("lack", problems.missing_keys), ("have an unknown", problems.unexpected_keys)):
        if names:
            raise UserError(f"The weights do not fit their config: they {problem} {names[0]}.")
    for mixer in model.mixers:
        mixer.refresh()
    return model


def with_packed_experts(
    weights: Mapping[str, Tensor], config: ModelConfig, device: torch.device
) -> dict[str, Tensor]:
    """`weights` with blocks and scales in place of the masters of MXFP4 experts. `device` does the work."""
    packed = dict(weights)
    for prefix, module in meta_model(config, KernelConfig(), torch.device("cpu")).named_modules():
        if hasattr(module, "pack_state_dict"):
            module.pack_state_dict(packed, f"{prefix}.", device)  # type: ignore[operator]
    return packed


def _round_matrices(model: HydraLM, device: torch.device) -> None:
    """Hold in the compute dtype the weights that each use would cast to it. No result changes."""
    roles, choices = roles_of(model), model.kernel_choices(device)
    matrices = [model.get_parameter(name) for name in roles if roles[name].kind not in ("small", "streams")]
    if model.config.embedding.norm:  # it is normed in fp32
        matrices = [matrix for matrix in matrices if matrix is not model.embedding.weight]
    rounds = "mhc" in choices and choices["mhc"].backend != "torch"  # the fallback projects in fp32
    if rounds and not model.defers_writes(device, model.dtype):  # the fused kernel reads fp32
        matrices += [m.fn for m in model.modules() if isinstance(m, DynamicHyperConnection | LearnedCollapse)]
    # Under autocast, only the mixer knows which of its weights it needs in full.
    unknown = {parameter for mixer in model.mixers if mixer.autocast for parameter in mixer.parameters()}
    for matrix in set(matrices) - unknown:
        matrix.data = matrix.data.to(model.dtype)


def _reset_unsaved_buffers(model: HydraLM) -> None:
    """A mixer may keep a table that is in no state dict. Drawing every weight would take far longer."""
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        for mixer in model.mixers:
            if dict(mixer.named_buffers()).keys() - mixer.state_dict().keys():
                mixer.reset_parameters()
