"""A needle in a haystack: whether a model can repeat a number that it read far back in a long text."""

import itertools
import random
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from hydralm.common.errors import UserError
from hydralm.data import Tokenizer
from hydralm.evaluation.likelihood import Request, likelihoods
from hydralm.model.stack import HydraLM

# The question is the needle's own start, so that a model needs no training on instructions.
CUE = " The secret number is"
FILLER = (
    " The river runs past the old mill. A cart goes slowly up the hill. Rain falls on the fields all day."
    " The baker opens her shop at dawn. Two boys walk home from school. The wind moves through the trees."
)
LENGTH_FACTORS = (0.5, 1, 2, 4, 8)  # of the training length
DEPTHS = (0, 25, 50, 75, 100)
TRIALS = 20


class Cell(NamedTuple):
    length: int  # tokens, the answer included
    depth: int  # the percentage of the haystack that comes before the needle
    accuracy: float  # the share of trials in which greedy decoding gives the whole number
    loss: float  # nats for the whole number


class Haystack:
    """Every length and depth gets the same numbers, so that cells differ by those two alone."""

    def __init__(self, tokenizer: Tokenizer, text: str | None = None, trials: int = TRIALS) -> None:
        self._eod, self._filler = tokenizer.eod, tokenizer.encode(FILLER if text is None else text)
        if not self._filler:
            raise UserError("The haystack has no text.")
        generator, self._cue = random.Random(0), tokenizer.encode(CUE)
        self._trials = []
        for _ in range(trials):
            # Encoded after the cue, since some tokenizers put a space before a text of its own.
            stated = f"{CUE} {generator.randrange(10_000, 100_000)}"
            answer = tokenizer.encode(stated)[len(self._cue) :]
            self._trials.append(
                (tokenizer.encode(f"{stated}."), answer, generator.randrange(len(self._filler)))
            )
        self.shortest = max(
            1 + len(needle) + len(self._cue) + len(answer) for needle, answer, _ in self._trials
        )

    def default_lengths(self, seq_len: int) -> list[int]:
        return sorted({max(self.shortest, int(factor * seq_len)) for factor in LENGTH_FACTORS})

    def requests(self, length: int, depth: int) -> list[Request]:
        if length < self.shortest:
            raise UserError(
                f"A length of {length} cannot hold the needle. Give --lengths of {self.shortest} or more."
            )
        requests = []
        for needle, answer, start in self._trials:
            count = length - 1 - len(needle) - len(self._cue) - len(answer)
            hay = [self._filler[(start + offset) % len(self._filler)] for offset in range(count)]
            cut = count * depth // 100
            requests.append(Request([self._eod, *hay[:cut], *needle, *hay[cut:], *self._cue], answer))
        return requests


def search(model: HydraLM, haystack: Haystack, lengths: Sequence[int], depths: Sequence[int]) -> list[Cell]:
    grid = {cell: haystack.requests(*cell) for cell in itertools.product(lengths, depths)}
    results = iter(likelihoods(model, [request for requests in grid.values() for request in requests]))
    cells = []
    for (length, depth), requests in grid.items():
        scores, found = zip(*itertools.islice(results, len(requests)), strict=True)
        cells.append(Cell(length, depth, statistics.fmean(found), -statistics.fmean(scores)))
    return cells


def describe(cells: Sequence[Cell]) -> str:
    lengths, depths = (list(dict.fromkeys(cell[axis] for cell in cells)) for axis in (0, 1))
    lines = ["accuracy (and the answer's loss in nats), by the needle's depth and the length in tokens"]
    lines.append("depth" + "".join(f"{length:>14,}" for length in lengths))
    for depth in depths:
        entries = (f"{cell.accuracy:.0%} ({cell.loss:.2f})" for cell in cells if cell.depth == depth)
        lines.append(f"{depth:>4}%" + "".join(f"{entry:>14}" for entry in entries))
    return "\n".join(lines) + "\n"
