"""Small models and batches for tests."""

import torch

from hydralm.config.overrides import load_config
from hydralm.data import Batch
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.stack import HydraLM
from tests.support.numerics import DEVICE

EVERY_PART = (
    "model.pattern=WF*E-",
    "+model.mixers.W={type:attention,window:4}",
    "+model.mixers.F={type:moe,experts:8,width:64,gain:2,shared_activation:relu2}",
    "model.attention.qk_norm=true",
    "model.attention.token_shift=true",
    "model.attention.value_embedding=true",
    "model.embedding={norm:true,tied:true,skip:'E-',ngram_orders:[2,3],ngram_rows:97,ngram_width:8}",
    "model.embedding.match_window=6",
    "model.mlp={activation:relu2,token_shift:true}",
    "model.logit_cap=2",
)


def tiny_config(*overrides):
    return load_config(["model=hydra_tiny", *overrides])


def build(config, dtype=torch.float32):
    with torch.device("meta"):
        model = HydraLM(config.model, config.kernels, dtype)
    model.initialise(DEVICE, config.seed)
    for bank in model.modules_of(ExpertBank):
        bank.auto_repack = False  # as in the trainer and the loader
    return model


def tiny_model(*overrides, dtype=torch.float32):
    return build(tiny_config(*overrides), dtype)


def random_batch(rows=2, seq_len=24, seed=0, vocab_size=512, device=DEVICE):
    """Packed documents of about seven tokens."""
    generator = torch.Generator().manual_seed(seed)
    tokens, targets = torch.randint(vocab_size, (2, rows, seq_len), generator=generator)
    doc_ids = (torch.rand(rows, seq_len, generator=generator) < 0.15).cumsum(1).int()
    return Batch(tokens.to(device), targets.to(device), doc_ids.to(device), 0)


def gradients(model, batch):
    model.zero_grad()
    loss, routing = model.loss(batch.tokens, batch.targets, batch.doc_ids)
    (loss + sum(layer.aux_loss for layer in routing)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}
