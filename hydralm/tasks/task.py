"""A task with the face of a `Corpus`. Its sequences are made as they are asked for."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from hydralm.common.errors import UserError
from hydralm.common.settings import require
from hydralm.data import Batch, Tokenizer
from hydralm.tasks.config import TaskConfig
from hydralm.tasks.problems import START, Problem, Recall, StateTracking

TRAINING, HELD_OUT = 0, 1
DRAWS_PER_COUNT = 4  # Philox's


class TaskSamples:
    """An endless stream of rows, one sequence each. Row i depends only on the problem, `key` and i."""

    def __init__(self, problem: Problem, seq_len: int, key: tuple[int, int]) -> None:
        fix = f"is too short for this task, which needs {problem.min_length}"
        require(seq_len >= problem.min_length, "train.seq_len", seq_len, fix)
        self.seq_len = seq_len
        self._problem = problem
        self._key = np.array(key, np.uint64)

    def batch(self, indices: range) -> Batch:
        draws = self._problem.draws(self.seq_len)
        counts = math.ceil(draws / DRAWS_PER_COUNT)
        # A counter-based generator can start at any row, and NumPy never changes its raw output.
        generator = np.random.Philox(key=self._key, counter=indices.start * counts)
        raw = generator.random_raw((indices.stop - indices.start, counts * DRAWS_PER_COUNT))
        noise = (raw[:: indices.step, :draws] >> np.uint64(1)).astype(np.int64)
        tokens, targets = map(torch.from_numpy, self._problem.pose(noise, self.seq_len))
        return Batch(tokens, targets, torch.zeros_like(tokens, dtype=torch.int32), 0)


class HeldOutSamples(TaskSamples):
    """The same for every seed. `tests` holds such sequences at each of the lengths to test."""

    def __init__(self, problem: Problem, seq_len: int, tokens: int, multiples: Sequence[int]) -> None:
        super().__init__(problem, seq_len, (HELD_OUT, seq_len))
        lengths = sorted({multiple * seq_len for multiple in multiples})
        self.tests = [TaskSamples(problem, length, (HELD_OUT, length)) for length in lengths]
        self._rows = max(1, tokens // seq_len)

    def __len__(self) -> int:
        return self._rows


class Task:
    """`tokenizer` is that of the weights being continued, if there are any."""

    def __init__(self, config: TaskConfig, tokenizer: Tokenizer | None = None) -> None:
        config.check()
        self._test_lengths = config.test_lengths
        self._problem: Problem = (
            Recall(config.pairs, config.symbols) if config.name == "recall" else StateTracking(config.items)
        )
        self.tokenizer = Tokenizer(None, self._problem.vocab_size, START)
        self.fingerprint = self._problem.description
        if tokenizer is not None and tokenizer.fingerprint != self.tokenizer.fingerprint:
            raise UserError(
                f"These weights were trained on another vocabulary than that of this task "
                f"({self._problem.description}). Start a new run, without init_from."
            )

    def describe(self) -> str:
        return f"{self._problem.description}, generated afresh. Chance is {1 / self._problem.answers:.1%}."

    def unigram_entropy(self) -> float:
        return math.log(self._problem.answers)

    def epochs(self, tokens: int) -> float:
        """None of an endless stream."""
        return 0.0

    def train_samples(self, seq_len: int, seed: int) -> TaskSamples:
        return TaskSamples(self._problem, seq_len, (TRAINING, seed))

    def validation_samples(self, seq_len: int, max_tokens: int) -> HeldOutSamples:
        return HeldOutSamples(self._problem, seq_len, max_tokens, self._test_lengths)
