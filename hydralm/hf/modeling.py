"""`HydraLM` behind transformers' interface for causal language models."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from hydralm.common.errors import UserError
from hydralm.data import IGNORE_INDEX
from hydralm.hf import masters
from hydralm.hf.cache import RecurrentCache
from hydralm.hf.configuration import HydraLMConfig
from hydralm.kernels.documents import PADDING_ID
from hydralm.model.config import KernelConfig
from hydralm.model.mixer import CannotDecode
from hydralm.model.stack import HydraLM


class HydraLMForCausalLM(PreTrainedModel, GenerationMixin):
    """`model` is the `HydraLM`. As there, parameters stay fp32 and `dtype` is that of the activations."""

    config_class = HydraLMConfig
    base_model_prefix = "model"
    accepts_loss_kwargs = True
    _no_split_modules = ("HydraLM",)
    # Assisted generation would have to take tokens back out of a recurrent state.
    _supported_generation_modes = (
        GenerationMode.GREEDY_SEARCH,
        GenerationMode.SAMPLE,
        GenerationMode.BEAM_SEARCH,
        GenerationMode.BEAM_SAMPLE,
    )

    def __init__(self, config: HydraLMConfig, kernels: KernelConfig | None = None) -> None:
        super().__init__(config)
        architecture = config.architecture()
        # transformers asks for a dtype by making it the default one.
        self._dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            held = masters.packed(architecture) if config.packed_experts else architecture
            self.model = HydraLM(held, kernels, self._dtype)
        finally:
            torch.set_default_dtype(self._dtype)
        self._reserved: list[str] = []
        self.post_init()
        if self.model.device.type != "meta":
            self._reserve_masters()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        cache: RecurrentCache | None = None,
        past_key_values: RecurrentCache | None = None,  # the name of `cache` in earlier transformers
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        num_items_in_batch: Tensor | int | None = None,
        return_dict: bool | None = None,
        **others: Any,  # wrappers pass `inputs_embeds=None` and the like
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """Padding is a document of its own. Without a cache, so is each run of `position_ids` from 0."""
        if asked := [name for name, value in others.items() if value is not None and value is not False]:
            raise TypeError(f"{type(self).__name__} does not support {asked[0]}.")
        if labels is not None and torch.is_grad_enabled():
            self._unpack_if_trained()
        cache = past_key_values if cache is None else cache
        device = input_ids.device.type
        # The layers do their own casting, so autocast only chooses their dtype.
        self._compute_in(
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.dtype
        )
        with torch.autocast(device, enabled=False):
            if (
                cache is None
                and use_cache
                and labels is None
                and not (self.training and torch.is_grad_enabled())
            ):
                cache = self._new_cache(len(input_ids))
            doc_ids = _doc_ids(input_ids, attention_mask, position_ids if cache is None else None)
            if cache is None:
                trunk = self.model.trunk(input_ids, doc_ids)
            else:
                trunk = cache.advance(self.model, input_ids, doc_ids)
            kept = trunk.streams if labels is not None else trunk.streams[:, -logits_to_keep:].contiguous()
            logits = self.model.head(kept, None, trunk.table)
        loss = None if labels is None else _loss(logits, labels, doc_ids, trunk.stats, num_items_in_batch)
        output = CausalLMOutputWithPast(loss, logits, cache)
        return output.to_tuple() if return_dict is False else output

    def _new_cache(self, batch_size: int) -> RecurrentCache:
        try:
            return RecurrentCache(self.model, batch_size)
        except CannotDecode as error:
            raise CannotDecode(
                f"{error} Pass use_cache=False to read every token again at each step."
            ) from None

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @classmethod
    def from_pretrained(cls, *arguments: Any, output_loading_info: bool = False, **options: Any) -> Any:
        model, report = super().from_pretrained(*arguments, output_loading_info=True, **options)
        if unread := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
            raise UserError(f"The weights do not fit their config: they lack {min(unread)}.")
        model._restore_derived_tensors()
        model._reserve_masters()
        return (model, report) if output_loading_info else model

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Does nothing, like the config's."""

    def _init_weights(self, module: nn.Module) -> None:
        """Each module has initialised itself."""

    def _restore_derived_tensors(self) -> None:
        """transformers leaves a buffer that is in no state dict empty, and runs no loading hooks."""
        device = self.model.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for mixer in self.model.mixers:
                if dict(mixer.named_buffers()).keys() - mixer.state_dict().keys():
                    loaded = {name: tensor.clone() for name, tensor in mixer.state_dict().items()}
                    mixer.reset_parameters()
                    mixer.load_state_dict(loaded)
                mixer.refresh()

    def _reserve_masters(self) -> None:
        if self.config.packed_experts:
            self._reserved = list(masters.reserve(self.model, self.config.architecture()))
            self._keys_to_ignore_on_save = {f"model.{name}{masters.SUFFIX}" for name in self._reserved}
            # DDP and FSDP read the parameters' sizes before anything says that training will start.
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                self._unpack_if_trained()

    def _unpack_if_trained(self) -> None:
        if any(self.model.get_parameter(name + masters.SUFFIX).requires_grad for name in self._reserved):
            self._unpack()

    def _unpack(self) -> None:
        masters.unpack(self.model, self.config.architecture(), self._reserved)
        self._reserved, self._keys_to_ignore_on_save, self.config.packed_experts = [], set(), False

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._unpack_if_trained()
        return super().train(mode)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *arguments: Any, **options: Any) -> Any:
        """`Trainer` resumes through this, and packing its checkpoint's masters would round them."""
        if any(f"model.{name}" in state_dict for name in self._reserved):
            self._unpack()
        return super().load_state_dict(state_dict, *arguments, **options)

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every `to`, `cuda` and `half` ends here. Tensors move, but only the activations change dtype."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        before = self.model.device
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=before)).dtype
        self._compute_in(self._dtype)
        super()._apply(keeping_dtype, recurse)
        if self.model.device != before and self.model.device.type == "cuda":
            for mixer in self.model.mixers:
                mixer.refresh()  # a GPU's kernels read copies of their own
        return self

    def _compute_in(self, dtype: torch.dtype) -> None:
        self.model.dtype = self.model.embedding.dtype = dtype
        for layer in self.model.layers:
            # Megatron casts a layer's input to this.
            layer.config.params_dtype = dtype  # type: ignore[union-attr]

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *_: Any, **__: Any) -> nn.Module:
        if new_num_tokens not in (None, self.config.vocab_size):
            raise NotImplementedError("The vocabulary of a hydralm model cannot be resized in transformers.")
        return self.model.embedding


def _doc_ids(tokens: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor | None:
    """`mask` may also cover the tokens in a cache."""
    if mask is None and positions is None:
        return None
    doc_ids = torch.ones_like(tokens, dtype=torch.int32)
    if positions is not None:
        doc_ids = doc_ids + (positions == 0).cumsum(-1, dtype=torch.int32)
    if mask is not None:
        if mask.ndim != 2:
            raise ValueError(f"attention_mask must be [batch, seq], not {list(mask.shape)}.")
        real = (mask != 0).int()
        if (F.pad(real, (1, 0)).diff() == 1).sum(1).max() > 1:
            raise ValueError(
                "attention_mask has padding between tokens, which a recurrent layer cannot skip. "
                "To generate, pad on the left."
            )
        doc_ids = doc_ids.where(real[:, -tokens.shape[1] :] == 1, PADDING_ID)
    return doc_ids.contiguous()


def _loss(
    logits: Tensor, labels: Tensor, doc_ids: Tensor | None, stats: list[Any], count: Tensor | int | None
) -> Tensor:
    """The mean over `count` targets, with the mixers' auxiliary losses. No document predicts the next."""
    targets = labels[:, 1:]
    if doc_ids is not None:
        targets = targets.masked_fill(doc_ids[:, 1:] != doc_ids[:, :-1], IGNORE_INDEX)
    total = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets.flatten(), reduction="sum")
    scored = (targets != IGNORE_INDEX).sum()
    # An auxiliary loss is a sum over all real tokens, however few of them are scored.
    real = labels.numel() if doc_ids is None else (doc_ids != PADDING_ID).sum()
    total = total + scored / real * sum(each.aux_loss for each in stats if hasattr(each, "aux_loss"))
    return total / (scored if count is None else count)
