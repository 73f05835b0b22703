"""The problems. Each turns rows of random numbers into tokens and targets.

Token 0 opens a sequence. A target is the answer at its position, and is never fed back as an input.
"""

import itertools
from typing import Protocol

import numpy as np

from hydralm.data import IGNORE_INDEX

START = 0


class Problem(Protocol):
    description: str
    vocab_size: int
    answers: int  # how many there are, all equally likely
    min_length: int

    def draws(self, length: int) -> int:
        """How many random numbers one sequence takes."""

    def pose(self, noise: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and targets [rows, length], from non-negative int64 `noise` [rows, draws]."""


class StateTracking:
    """Each token is a permutation, and its target is the composition of all so far."""

    min_length = 2

    def __init__(self, items: int) -> None:
        permutations = list(itertools.permutations(range(items)))  # the identity is first
        number = {permutation: index for index, permutation in enumerate(permutations)}
        self._products = np.array(
            [[number[tuple(state[i] for i in move)] for move in permutations] for state in permutations]
        )
        self.answers = len(permutations)
        self.vocab_size = 1 + self.answers
        self.description = "Parity" if items == 2 else f"Composing permutations of {items} items"

    def draws(self, length: int) -> int:
        return length - 1

    def pose(self, noise: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        moves = noise % self.answers
        tokens, targets = _blank(len(noise), length, START)
        tokens[:, 1:] = 1 + moves
        state = np.zeros(len(noise), np.int64)
        for position, move in enumerate(moves.T, start=1):
            state = self._products[state, move]
            targets[:, position] = 1 + state
        return tokens, targets


class Recall:
    """Key-value pairs, then blanks among which each key comes once more. Its target is its value."""

    BLANK = 1
    FIRST_KEY = 2

    def __init__(self, pairs: int, symbols: int) -> None:
        self._pairs = pairs
        self.answers = symbols
        self.vocab_size = self.FIRST_KEY + 2 * symbols
        self.min_length = 1 + 3 * pairs
        self.description = f"Recall of {pairs} pairs among {symbols} keys and values"

    def draws(self, length: int) -> int:
        return self.answers + self._pairs + (length - 1 - 2 * self._pairs)

    def pose(self, noise: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        pairs, symbols = self._pairs, self.answers
        for_keys, for_values, for_places = np.split(noise, [symbols, symbols + pairs], axis=1)
        pairs_end = 1 + 2 * pairs
        keys = self.FIRST_KEY + for_keys.argsort(axis=1)[:, :pairs]
        values = self.FIRST_KEY + symbols + for_values % symbols
        places = pairs_end + for_places.argsort(axis=1)[:, :pairs]

        tokens, targets = _blank(len(noise), length, self.BLANK)
        tokens[:, 0], tokens[:, 1:pairs_end:2], tokens[:, 2:pairs_end:2] = START, keys, values
        np.put_along_axis(tokens, places, keys, axis=1)
        np.put_along_axis(targets, places, values, axis=1)
        return tokens, targets


def _blank(rows: int, length: int, token: int) -> tuple[np.ndarray, np.ndarray]:
    return np.full((rows, length), token, np.int64), np.full((rows, length), IGNORE_INDEX, np.int64)
