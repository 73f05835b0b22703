import json
from dataclasses import asdict, dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, pipeline

import hydralm
from hydralm.hf import HydraLMConfig, cache
from hydralm.inference import decoder
from hydralm.layers import CannotDecode, Mixer
from hydralm.model import registry
from tests.support.models import EVERY_PART, tiny_config

PROMPTS = ["the cat sees a dog and then", "a", "old red bird"]
BLOCKS = "model.layers.1.mixer.module.experts.down_proj_blocks"


@pytest.fixture
def tokens(model):
    return torch.randint(model.config.vocab_size, (2, 12))


def expert_bytes(model):
    return sum(p.nbytes for name, p in model.named_parameters() if ".experts." in name)


def test_it_gives_the_runs_logits_from_packed_experts(run, model, tokens):
    torch.testing.assert_close(model(tokens).logits, hydralm.load(run, "cpu")[0](tokens))
    assert model.state_dict()[BLOCKS].dtype == torch.uint8 and expert_bytes(model) == 0


def test_an_unsupported_argument_is_refused_only_if_it_asks_for_something(model, tokens):
    assert model(tokens, inputs_embeds=None, output_attentions=False).logits.shape[:2] == tokens.shape
    with pytest.raises(TypeError, match="does not support output_hidden_states"):
        model(tokens, output_hidden_states=True)


def test_padding_and_packing_change_no_logit(model, tokens):
    alone = model(tokens[:1, :5]).logits[0]
    rows = torch.stack([tokens[0], tokens[0].roll(7)])
    mask = torch.tensor([[1] * 5 + [0] * 7, [0] * 7 + [1] * 5])
    padded = model(rows, attention_mask=mask).logits
    packed = model(rows[1:], position_ids=torch.tensor([[*range(7), *range(5)]])).logits
    for logits in (padded[0, :5], padded[1, 7:], packed[0, 7:]):
        torch.testing.assert_close(logits, alone)
    with pytest.raises(ValueError, match="pad on the left"):
        model.generate(rows, attention_mask=mask, max_new_tokens=2, min_new_tokens=2)


def test_the_loss_is_hydralms_own_with_its_auxiliary_part():
    settings = asdict(tiny_config(*EVERY_PART, "model.moe.balance=aux_loss").model)
    model = AutoModelForCausalLM.from_config(HydraLMConfig(model=settings)).train()
    tokens, positions = torch.randint(512, (1, 9)), torch.tensor([[*range(4), *range(5)]])
    targets = tokens.roll(-1, 1).index_fill(1, torch.tensor([3, 8]), -100)
    total, stats = model.model.loss(tokens, targets, (positions == 0).cumsum(1).int())
    auxiliary = sum(layer.aux_loss for layer in stats)
    assert auxiliary > 0.01
    for count, options in ((7, {}), (20, {"num_items_in_batch": 20})):
        loss = model(tokens, position_ids=positions, labels=tokens, **options).loss
        torch.testing.assert_close(loss, (total + auxiliary * 7 / 9) / count)


def assert_the_cache_changes_nothing(model, inputs, **options):
    options |= {
        "max_new_tokens": 6,
        "min_new_tokens": 6,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    cached, plain = (model.generate(**inputs, use_cache=use, **options) for use in (True, False))
    assert torch.equal(cached.sequences, plain.sequences)
    torch.testing.assert_close(cached.logits, plain.logits, atol=1e-4, rtol=1e-4)
    return cached


@pytest.mark.parametrize("beams", [1, 3])
def test_generate_with_padding_and_beams(model, tokenizer, beams):
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    lengths = []
    model.model.embedding.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    together = assert_the_cache_changes_nothing(model, batch, num_beams=beams).sequences
    assert lengths[:6] == [batch.input_ids.shape[1], 1, 1, 1, 1, 1]
    alone = model.generate(
        **tokenizer(PROMPTS[1], return_tensors="pt"), num_beams=beams, max_new_tokens=6, min_new_tokens=6
    )
    assert torch.equal(together[1, -6:], alone[0, -6:])


def test_reordering_moves_each_rows_whole_state(model, tokens):
    mask = torch.tensor([[1] * 12, [0] * 6 + [1] * 6])
    held = model(tokens[:, :6], mask[:, :6], use_cache=True)[1]
    held.reorder_cache(torch.tensor([1, 0]))
    logits = model(tokens.flip(0)[:, 6:], mask.flip(0), cache=held).logits
    torch.testing.assert_close(logits.flip(0), model(tokens, mask).logits[:, 6:], atol=1e-4, rtol=1e-4)


def test_a_cache_outgrows_its_room_and_padding_may_end_with_a_call(model, tokens, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_MULTIPLE", 1)
    monkeypatch.setattr(decoder, "CHUNK", 3)
    mask = torch.tensor([[1] * 12, [0] * 3 + [1] * 9])
    parts, held = [], None
    for start, end in ((0, 1), (1, 3), (3, 4), (4, 11), (11, 12)):
        logits, held = model(tokens[:, start:end], mask[:, :end], cache=held, use_cache=True).to_tuple()
        parts.append(logits)
    torch.testing.assert_close(torch.cat(parts, 1), model(tokens, mask).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_dtype_is_that_of_the_activations_and_loses_nothing(folder, model, tokens, dtype):
    exact = model(tokens).logits
    with torch.autocast("cpu", dtype):
        under_autocast = model(tokens).logits
    rounded = model.to(dtype)(tokens).logits
    assert model.dtype == rounded.dtype == dtype and (rounded - exact).norm() < 0.05 * exact.norm()
    assert torch.equal(under_autocast, rounded)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(tokens).logits, rounded)
    assert model.generate(tokens, max_new_tokens=2, min_new_tokens=2).shape == (2, 14)
    assert torch.equal(model.float()(tokens).logits, exact)


def test_save_pretrained_keeps_every_tensor_and_hydralm_reads_its_shards(
    folder, model, tokenizer, tokens, tmp_path
):
    model.save_pretrained(tmp_path / "whole")
    saved, first = (load_file(path / "model.safetensors") for path in (tmp_path / "whole", folder))
    torch.testing.assert_close(saved, first, rtol=0, atol=0)
    assert (tmp_path / "whole/modeling_hydralm.py").is_file()

    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    with pytest.raises(hydralm.UserError, match=r"tokenizer\.save_pretrained"):
        hydralm.load(tmp_path / "shards")
    tokenizer.save_pretrained(tmp_path / "shards")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    torch.testing.assert_close(hydralm.load(tmp_path / "shards", "cpu")[0](tokens), model(tokens).logits)


def test_a_missing_tensor_is_refused(model, tmp_path):
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights[BLOCKS]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(hydralm.UserError, match=f"lack {BLOCKS}"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_pipeline_gives_hydralms_text(run, folder):
    generator = pipeline("text-generation", str(folder), device="cpu")
    results = generator(PROMPTS, max_new_tokens=5, do_sample=False, batch_size=3, return_full_text=False)
    model, tokenizer = hydralm.load(run, "cpu")
    prompts = [[tokenizer.eod, *tokenizer.encode(prompt)] for prompt in PROMPTS]
    ours = decoder.Decoder(model, prompts, 5, hydralm.Sampling(temperature=0))
    rows = zip(*(ours.step() for _ in range(5)), strict=True)
    expected = [tokenizer.decode(row[: (*row, tokenizer.eod).index(tokenizer.eod)]) for row in rows]
    assert [result[0]["generated_text"] for result in results] == expected and any(expected)


def test_trainer_lowers_the_loss_changes_the_experts_and_resumes(folder, model, tokenizer, command, tmp_path):
    ids = torch.tensor(tokenizer("a lathe hits the drill").input_ids)
    batch = {"input_ids": ids[None], "labels": ids[None]}

    def train(model, **options):
        arguments = TrainingArguments(
            tmp_path,
            max_steps=4,
            learning_rate=5e-3,
            save_steps=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"input_ids": ids, "labels": ids}] * 2
        trainer = Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
        trainer.train(**options)
        assert trainer.evaluate(data)["eval_loss"] == pytest.approx(model(**batch).loss.item(), abs=1e-4)
        return model.eval()

    with torch.no_grad():
        before = model(**batch).loss
    after, last = train(model)(**batch), tmp_path / "checkpoint-4"
    assert after.loss < before - 0.5

    command("export", last, tmp_path / "packed", "--format", "hf")
    old, new = (load_file(path / "model.safetensors")[BLOCKS] for path in (folder, tmp_path / "packed"))
    assert (old != new).float().mean() > 0.05
    assert not json.loads((last / "config.json").read_text())["packed_experts"]
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(last)(ids[None]).logits, after.logits)
    torch.testing.assert_close(hydralm.load(last, "cpu")[0](ids[None]), after.logits)
    resumed = train(
        AutoModelForCausalLM.from_pretrained(folder), resume_from_checkpoint=tmp_path / "checkpoint-2"
    )
    torch.testing.assert_close(resumed.state_dict(), model.state_dict())


def test_only_experts_that_will_train_are_unpacked(folder, model, tokens, monkeypatch):
    packed = model(tokens).logits
    assert expert_bytes(model.requires_grad_(False).train()) == 0
    assert expert_bytes(model.requires_grad_(True).train()) > 0
    torch.testing.assert_close(model(tokens).logits, packed)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert expert_bytes(AutoModelForCausalLM.from_pretrained(folder)) == expert_bytes(model)


@pytest.mark.gpu
def test_on_a_gpu_it_gives_the_runs_logits_generates_and_trains(run, model, tokens):
    model, tokens = model.to("cuda", torch.bfloat16), tokens.cuda()
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits, hydralm.load(run, "cuda")[0](tokens))
    assert model.generate(tokens, num_beams=2, max_new_tokens=3, min_new_tokens=3).shape == (2, 15)
    model.train()(tokens, labels=tokens).loss.backward()
    assert model.get_parameter(BLOCKS.removesuffix("_blocks")).grad.any()
    assert model.eval().to("cpu", torch.float32)(tokens.cpu()).logits.isfinite().all()


@dataclass
class Sums:
    by_name: dict


class RunningSum(Mixer):
    """Its state is a dataclass with the batch last, and it has a buffer that is not saved."""

    def __init__(self, width, config):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.register_buffer("ramp", torch.linspace(0, 1, width), persistent=False)

    def forward(self, x, doc_ids=None, state=None):
        sums = x.cumsum(1)
        if state is not None:
            sums = sums + state.by_name["sum"].T[:, None]
            state.by_name["sum"].copy_(sums[:, -1].T)
        return self.linear(sums) * self.ramp

    def new_state(self, batch_size, max_len, device, dtype):
        return Sums({"sum": torch.zeros(len(self.ramp), batch_size, device=device, dtype=dtype)})


def test_a_plugins_mixer_is_saved_loaded_and_searched_with_beams(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.MIXER_TYPES, "running_sum", RunningSum)
    settings = asdict(tiny_config("model.pattern=S-", "+model.mixers.S={type:running_sum}").model)
    built = AutoModelForCausalLM.from_config(HydraLMConfig(model=settings))
    built.save_pretrained(tmp_path)
    model, tokens = AutoModelForCausalLM.from_pretrained(tmp_path), torch.randint(512, (2, 3))
    assert torch.equal(model(tokens).logits, built(tokens).logits)
    assert_the_cache_changes_nothing(model, {"input_ids": tokens}, num_beams=3)

    monkeypatch.delattr(RunningSum, "new_state")
    with pytest.raises(CannotDecode, match="use_cache=False"):
        model.generate(tokens, max_new_tokens=2)
