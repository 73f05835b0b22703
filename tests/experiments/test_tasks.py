import itertools
import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from hydralm.common.errors import UserError
from hydralm.common.settings import SettingError
from hydralm.data import IGNORE_INDEX, Tokenizer
from hydralm.tasks import Task, TaskConfig
from hydralm.tasks.accuracy import accuracies
from tests.experiments.support import TINY_TASK, hydralm

seeds = st.integers(0, 2**32 - 1)
PARITY = TaskConfig("state_tracking", items=2, test_lengths=[1, 2, 3, 8])
RECALL = TaskConfig("recall", pairs=4, symbols=16)
few = settings(max_examples=20)


@few
@given(seeds, st.integers(2, 40))
def test_parity_targets_count_the_ones(seed, length):
    batch = Task(PARITY).train_samples(length, seed).batch(range(3))
    assert torch.equal(batch.targets[:, 1:] - 1, (batch.tokens[:, 1:] - 1).cumsum(1) % 2)
    assert (batch.targets[:, 0] == IGNORE_INDEX).all()


@few
@given(seeds, st.integers(3, 5))
def test_permutation_targets_follow_shuffled_cards(seed, items):
    shuffles = list(itertools.permutations(range(items)))
    batch = Task(TaskConfig("state_tracking", items)).train_samples(20, seed).batch(range(1))
    cards = tuple(range(items))
    for token, target in zip(batch.tokens[0, 1:], batch.targets[0, 1:], strict=True):
        cards = tuple(cards[place] for place in shuffles[token - 1])
        assert shuffles[target - 1] == cards


@few
@given(seeds, st.integers(1, 8), st.integers(0, 30))
def test_recall_asks_once_for_each_key_and_never_shows_the_answer(seed, pairs, spare):
    batch = (
        Task(TaskConfig("recall", pairs=pairs, symbols=8))
        .train_samples(1 + 3 * pairs + spare, seed)
        .batch(range(2))
    )
    end = 1 + 2 * pairs
    for tokens, targets in zip(batch.tokens.tolist(), batch.targets.tolist(), strict=True):
        told = dict(zip(tokens[1:end:2], tokens[2:end:2], strict=True))
        asked = [(key, value) for key, value in zip(tokens, targets, strict=True) if value != IGNORE_INDEX]
        assert len(told) == pairs
        assert sorted(asked) == sorted(told.items())
        assert not set(told.values()) & set(tokens[end:])


@few
@given(
    st.sampled_from([PARITY, RECALL]), seeds, st.integers(0, 10**9), st.integers(1, 3), st.integers(30, 37)
)
def test_a_row_depends_on_its_number_and_seed_but_not_on_its_batch(config, seed, first, stride, length):
    samples = Task(config).train_samples(length, seed)
    rows = range(first, first + 7, stride)
    alone = torch.cat([samples.batch(range(row, row + 1)).tokens for row in rows])
    assert torch.equal(samples.batch(rows).tokens, alone)
    assert len(alone.unique(dim=0)) == len(rows)
    assert not torch.equal(Task(config).train_samples(length, seed + 1).batch(rows).tokens, alone)


def test_held_out_rows_are_not_trained_on():
    held_out = Task(PARITY).validation_samples(64, 640)
    trained = [Task(PARITY).train_samples(64, seed).batch(range(10)).tokens for seed in (0, 1, 64)]
    assert len(held_out) == 10
    assert len(torch.cat([held_out.batch(range(10)).tokens, *trained]).unique(dim=0)) == 40


def parity_solver(reach):
    """A model that is right up to `reach` tokens into a document, and wrong from there on."""

    def model(tokens, doc_ids):
        same = (doc_ids[:, :, None] == doc_ids[:, None, :]).tril()
        ones = (same & (tokens[:, None, :] == 2)).sum(-1)
        return F.one_hot(1 + (ones + (same.sum(-1) > reach)) % 2, 3).float()

    return model


@pytest.mark.parametrize(
    ("reach", "expected"), [(64, [1, 1, 1, 1]), (8, [1, 0, 0, 0]), (12, [1, 0.5, 0, 0]), (4, [0, 0, 0, 0])]
)
def test_accuracy_is_that_of_each_lengths_second_half(reach, expected):
    samples = Task(PARITY).validation_samples(8, 256)
    scores = accuracies(parity_solver(reach), samples, 16, torch.device("cpu"))
    assert scores == dict(zip([f"accuracy/{n}" for n in (8, 16, 24, 64)], expected, strict=True))


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (TaskConfig("sorting"), "task.name"),
        (TaskConfig("state_tracking", items=12), "task.items"),
        (TaskConfig("recall", pairs=9, symbols=8), "task.symbols"),
        (TaskConfig("recall", test_lengths=[]), "task.test_lengths"),
        (TaskConfig("recall", pairs=16), "train.seq_len=48 .* needs 49"),
    ],
)
def test_an_impossible_task_is_refused(config, key):
    with pytest.raises(SettingError, match=key):
        Task(config).train_samples(48, 0)


def test_weights_of_another_vocabulary_are_refused():
    with pytest.raises(UserError, match="another vocabulary"):
        Task(PARITY, Tokenizer(None, 512, 0))


def test_a_run_learns_short_parity_and_reports_longer(tmp_path):
    model = ["model.pattern=*-", "model.streams.kind=none", "train.seq_len=3", "train.batch_size=32"]
    assert hydralm("train", *TINY_TASK, *model, "train.steps=40", "eval.tokens=768", "run_dir=run") == 0
    accuracy = json.loads((tmp_path / "run/summary.json").read_text())["accuracy"]
    assert list(accuracy) == ["3", "6", "12", "24"]
    assert accuracy["3"] == 1
    assert accuracy["24"] < 0.7
