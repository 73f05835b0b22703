"""The weights of a layer's routed experts, and the copies of them that the kernels read."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hydralm.common.torch_internals import UnroundedBuffers
from hydralm.kernels import mxfp4
from hydralm.kernels.experts import ExpertWeights, prepack, reads_fragments, routed_experts
from hydralm.kernels.mxfp4 import Packed
from hydralm.model.inputs import own_precision, require_floating
from hydralm.model.mixers.config import check_bank
from hydralm.model.roles import Role

__all__ = ["ExpertBank", "QuantisationError"]

PROJECTIONS = ("gate_up_proj", "down_proj")


class QuantisationError(NamedTuple):
    relative_error: Tensor  # ‖decoded − master‖ / ‖master‖
    clipped_fraction: Tensor  # of the masters, those beyond their block's largest code


class ExpertBank(UnroundedBuffers):
    """SwiGLU experts, in gpt-oss's names and order: even rows of `gate_up_proj` gate the odd ones.

    | `weights`    | state dict                        | multiplies by                  |
    | bf16         | fp32 masters [experts, out, in]   | the masters, in x's dtype      |
    | mxfp4        | the same                          | their MXFP4 codes              |
    | mxfp4_frozen | `…_blocks` and `…_scales`         | those                          |

    Each mode also loads the other modes' state dicts.

    Every forward pass quantises or casts the masters again, since nothing tells a module that they have
    changed. To save that work, set `auto_repack` to False and call `repack` whenever they do change.
    """

    auto_repack = True

    def __init__(
        self,
        experts: int,
        width: int,
        hidden: int,
        *,
        weights: str = "mxfp4",
        scale_rule: str = "even",
        backend: str = "auto",
        residual_branches: int = 1,
    ) -> None:
        super().__init__()
        check_bank(width, hidden, weights, scale_rule)
        self.weights, self.scale_rule, self.backend = weights, scale_rule, backend
        self.residual_branches = residual_branches
        self.shapes = {"gate_up_proj": (experts, 2 * hidden, width), "down_proj": (experts, width, hidden)}
        self.frozen = weights == "mxfp4_frozen"
        self.quantised = weights != "bf16"
        for name, shape in self.shapes.items():
            blocks, scales = Packed.empty(shape) if self.quantised else (None, None)
            self.register_parameter(name, None if self.frozen else nn.Parameter(torch.empty(shape)))
            self.register_buffer(f"{name}_blocks", blocks, persistent=self.frozen)
            self.register_buffer(f"{name}_scales", scales, persistent=self.frozen)
            self.register_buffer(f"{name}_bf16", None, persistent=False)
            self.register_buffer(f"{name}_fragments", None, persistent=False)
        self.reset_parameters()

    @property
    def weight_count(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws as `Linear` does, with the output scaled down for depth, and the same in every mode."""
        for name, gain in zip(PROJECTIONS, (1.0, self.residual_branches**-0.5), strict=True):
            shape = self.shapes[name]
            values = torch.empty(shape, device=self._device) if self.frozen else getattr(self, name)
            bound = gain / math.sqrt(shape[2])
            nn.init.uniform_(values, -bound, bound)
            if self.frozen and not values.is_meta:
                self._quantise(values, self._packed(name))
        self.repack(self.quantised)

    @torch.no_grad()
    def repack(self, quantise: bool = True) -> None:
        """Refresh, in place, what the kernels read: once after each optimizer step.

        With `quantise=False` an `mxfp4` bank computes like a `bf16` one. Changing that argument
        changes which buffers `forward` reads, so a CUDA graph must then be captured again.
        """
        self.quantised = self.frozen or (self.weights == "mxfp4" and quantise)
        if self._device.type == "meta":
            return
        for name in PROJECTIONS:
            master, cast = getattr(self, name), getattr(self, f"{name}_bf16")
            if self.quantised or not master.is_cuda:
                cast = None
            else:
                cast = master.detach().bfloat16() if cast is None else cast.copy_(master)
            setattr(self, f"{name}_bf16", cast)
            if self.quantised and not self.frozen:
                self._quantise(master, self._packed(name))
        if self.quantised and (self.prepacked or self._needs_fragments(torch.bfloat16, None)):
            self._prepack()

    @own_precision()
    def forward(self, x: Tensor, expert_ids: Tensor, gates: Tensor) -> Tensor:
        """x [tokens, width]; expert_ids and gates [tokens, k]."""
        require_floating(self, x)
        if self._reads_masters:
            weights = [self._from_master(name) for name in PROJECTIONS]
            return routed_experts(x, expert_ids, gates, *weights, backend=self.backend)
        if not torch.is_grad_enabled():
            self.prepare_inference(x.dtype, expert_ids.numel())
        return routed_experts(x, expert_ids, gates, *self.operands(x.dtype), backend=self.backend)

    def prepare_inference(self, dtype: torch.dtype, slots: int) -> None:
        """Make the fragment-order copy now, if a call with `slots` = tokens × k would read it.

        `forward` does so by itself, but compiled code would then compile again on its second call.
        """
        if not self.prepacked and self._needs_fragments(dtype, slots):
            self._prepack()

    def operands(self, dtype: torch.dtype) -> list[ExpertWeights]:
        """gate_up and down, as `routed_experts` takes them for inputs of `dtype`."""
        operands = []
        for name in PROJECTIONS:
            master, cast = getattr(self, name), getattr(self, f"{name}_bf16")
            if self.quantised:
                blocks, scales = self._packed(name)
                operands.append(ExpertWeights(blocks, scales, master, getattr(self, f"{name}_fragments")))
            else:
                values = cast if cast is not None and cast.dtype == dtype else master
                operands.append(ExpertWeights(values, master=master))
        return operands

    def parameter_roles(self) -> dict[str, Role]:
        gate_up = Role("matrix", parts=(slice(0, None, 2), slice(1, None, 2)))
        return {} if self.frozen else {"gate_up_proj": gate_up, "down_proj": Role("matrix", output=True)}

    @torch.no_grad()
    def quantisation_error(self) -> QuantisationError:
        """How far the weights in use are from the masters: zeros where nothing is being quantised."""
        error, norm, clipped = torch.zeros(3, device=self._device)
        if self.frozen or not self.quantised:
            return QuantisationError(error, clipped)
        for name in PROJECTIONS:
            master = getattr(self, name)
            packed = self._quantise(master) if self._reads_masters else self._packed(name)
            error += (mxfp4.dequantise(packed) - master).square().sum()
            norm += master.square().sum()
            clipped += mxfp4.clipped(master, packed.scales).sum()
        return QuantisationError((error / norm).sqrt(), clipped / self.weight_count)

    @property
    def prepacked(self) -> bool:
        return self.down_proj_fragments is not None

    def extra_repr(self) -> str:
        experts, width, hidden = self.shapes["down_proj"]
        return f"{experts=}, {width=}, {hidden=}, weights={self.weights}"

    @property
    def _device(self) -> torch.device:
        return getattr(self, "down_proj_blocks" if self.frozen else "down_proj").device

    @property
    def _reads_masters(self) -> bool:
        # On the meta device a plan traces what the trainer would run.
        return self.auto_repack and not self.frozen and self._device.type != "meta"

    def _from_master(self, name: str) -> ExpertWeights:
        """In new memory: an earlier forward pass may still need its own copy for its backward pass."""
        master = getattr(self, name)
        if not self.quantised:
            return ExpertWeights(master, master=master)
        blocks, scales = self._quantise(master)
        return ExpertWeights(blocks, scales, master)

    def _needs_fragments(self, dtype: torch.dtype, inference_slots: int | None) -> bool:
        return self._device.type == "cuda" and reads_fragments(
            self.backend, self._device, dtype, *self.operands(dtype), inference_slots=inference_slots
        )

    def _prepack(self) -> None:
        for name, weights in zip(PROJECTIONS, self.operands(torch.bfloat16), strict=True):
            setattr(self, f"{name}_fragments", prepack(weights).fragments)

    def _packed(self, name: str) -> Packed:
        return Packed(getattr(self, f"{name}_blocks"), getattr(self, f"{name}_scales"))

    def _quantise(self, values: Tensor, out: Packed | None = None) -> Packed:
        # Both quantisers give the same bytes, and a bank may be built on a CPU before it moves.
        backend = "torch" if self.backend == "torch" else "auto"
        values = values.float() if values.dtype == torch.float64 else values
        return mxfp4.quantise(values, self.scale_rule, out=out, backend=backend)

    def pack_state_dict(self, state_dict: dict[str, Tensor], prefix: str, device: torch.device) -> None:
        """Replace this bank's masters in `state_dict` by their blocks and scales, if its mode is MXFP4."""
        for key in (prefix + name for name in PROJECTIONS):
            if self.weights != "bf16" and key in state_dict:
                blocks, scales = self._quantise(state_dict.pop(key).to(device))
                state_dict[f"{key}_blocks"], state_dict[f"{key}_scales"] = blocks.cpu(), scales.cpu()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for key in (prefix + name for name in PROJECTIONS):
            blocks, scales = f"{key}_blocks", f"{key}_scales"
            if blocks in state_dict and scales in state_dict:
                packed = Packed(state_dict[blocks], state_dict[scales])
                packed.check()
                if not self.frozen:
                    state_dict[key] = mxfp4.dequantise(packed)
                    del state_dict[blocks], state_dict[scales]
            elif self.frozen and key in state_dict:
                state_dict[blocks], state_dict[scales] = self._quantise(state_dict.pop(key))
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.repack(self.quantised)
