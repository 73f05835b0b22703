"""hydralm's models in transformers. Importing this registers them with the Auto classes."""

from transformers import AutoConfig, AutoModelForCausalLM

from hydralm.hf.configuration import HydraLMConfig
from hydralm.hf.modeling import HydraLMForCausalLM

__all__ = ["HydraLMConfig", "HydraLMForCausalLM"]

AutoConfig.register(HydraLMConfig.model_type, HydraLMConfig)
AutoModelForCausalLM.register(HydraLMConfig, HydraLMForCausalLM)
