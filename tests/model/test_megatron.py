"""Our mixers in Megatron's own stack."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.mamba_block import MambaStack, MambaStackSubmodules
from megatron.core.transformer import TransformerConfig

from hydralm.specs import layer_spec
from tests.support.docs import python_examples
from tests.support.numerics import DEVICE, assert_close


def stack_of(config, spec, groups):
    wants_types = "layer_type_list" in inspect.signature(MambaStack).parameters
    options = {"layer_type_list": ["M"] * config.num_layers} if wants_types else {}
    submodules = MambaStackSubmodules(mamba_layer=spec)
    return MambaStack(config, submodules, post_layer_norm=False, pg_collection=groups, **options)


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group(
            "nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
        parallel_state.initialize_model_parallel()
        (source,) = python_examples("scaling.md")
        exec(source, names := {})
        names["stack"] = stack_of(names["config"], names["mamba3"], names["groups"])
        names["stack"].layers = names["layers"]
        yield names
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def test_the_documented_stack_honours_packed_sequences(example):
    stack, hidden = example["stack"], example["hidden"]
    alone = torch.cat([stack(part, attention_mask=None) for part in hidden.split([20, 12])])
    assert_close(example["output"], alone, 1e-5)
    assert not torch.allclose(example["output"], stack(hidden, attention_mask=None), atol=1e-4)
    example["output"].square().sum().backward()
    assert all(parameter.grad.any() for parameter in stack.parameters())


@pytest.mark.parametrize("name", ["mamba3", "m2rnn"])
def test_megatrons_stack_builds_a_spec_and_passes_on_the_packing(example, name):
    stack, hidden = stack_of(example["config"], example[name], example["groups"]), example["hidden"]
    alone = torch.cat([stack(part, attention_mask=None) for part in hidden.split([20, 12])])
    assert_close(stack(hidden, attention_mask=None, packed_seq_params=example["packing"]), alone, 1e-5)


def test_any_batch_first_module_fits_with_megatrons_residual():
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, hidden_dropout=0.0)
    layer = layer_spec(lambda width: torch.nn.Softmax(dim=1))(config, pg_collection=ProcessGroupCollection())
    hidden = torch.randn(5, 2, 8)
    assert_close(layer(hidden), hidden + layer.norm(hidden).softmax(dim=0), 1e-6)


@pytest.mark.gpu
def test_megatrons_ddp_and_schedule_give_the_plain_gradients(example):
    class Model(torch.nn.Module):
        model_type = ModelType.encoder_or_decoder

        def __init__(self):
            super().__init__()
            self.config, self.stack = example["config"], example["stack"].to(DEVICE)

        def set_input_tensor(self, unused):
            pass

        def forward(self, hidden):
            totals = torch.tensor([0, 20, 32], dtype=torch.int32, device=DEVICE)
            packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=totals, cu_seqlens_kv=totals)
            return self.stack(hidden, attention_mask=None, packed_seq_params=packing).square().sum()

    model, batches = Model(), torch.randn(2, 32, 1, 64, device=DEVICE)
    model.zero_grad()
    expected = torch.autograd.grad(sum(map(model, batches)) / 2, list(model.parameters()))
    wrapped = DistributedDataParallel(copy.copy(model.config), DistributedDataParallelConfig(), model)
    wrapped.zero_grad_buffer()
    get_forward_backward_func()(
        forward_step_func=lambda data, module: (module(next(data)), lambda loss: (loss, {})),
        data_iterator=iter(batches),
        model=wrapped,
        num_microbatches=2,
        seq_length=32,
        micro_batch_size=1,
    )
    wrapped.finish_grad_sync()
    for (name, parameter), grad in zip(model.named_parameters(), expected, strict=True):
        assert_close(parameter.main_grad, grad, 1e-3, name)


def test_megatron_imports_without_torchscript():
    program = "import torch; vars(torch.jit).pop('script', None); import hydralm.specs"
    program += "; print(hasattr(torch.jit, 'script'))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
