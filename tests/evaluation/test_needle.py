import json
import re

import pytest

from hydralm.evaluation import needle
from hydralm.evaluation.heat_map import heat_map
from hydralm.evaluation.likelihood import Likelihood
from hydralm.evaluation.needle import CUE, Haystack


@pytest.mark.parametrize("depth", [0, 40, 100])
def test_each_text_has_its_length_and_one_needle_at_its_depth(loaded, depth):
    tokenizer, numbers = loaded[1], set()
    for context, answer in Haystack(tokenizer, " cat", trials=3).requests(300, depth):
        number = tokenizer.decode(answer)
        before, after = re.fullmatch(f"(.*){CUE}{number}\\.(.*){CUE}", tokenizer.decode(context)).groups()
        assert len(context) + len(answer) == 300 and context[0] == tokenizer.eod
        assert re.fullmatch(r" \d{5}", number) and not (before + after).replace(" cat", "")
        assert len(before) / len(before + after) == pytest.approx(depth / 100, abs=0.01)
        numbers.add(number)
    assert len(numbers) == 3


def test_a_reader_with_a_window_finds_only_the_needles_inside_it(loaded, monkeypatch):
    tokenizer = loaded[1]

    def read_the_last_100(_, requests):
        found = (tokenizer.decode(answer) in tokenizer.decode(text[-100:]) for text, answer in requests)
        return [Likelihood(-1.0 if each else -9.0, each) for each in found]

    monkeypatch.setattr(needle, "likelihoods", read_the_last_100)
    cells = needle.search(None, Haystack(tokenizer, trials=2), [100, 140, 400], [0, 50, 100])
    accuracy, loss = (axes.images[0].get_array() for axes in heat_map(cells, 128).axes)
    assert accuracy.tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]] and (loss == 9 - 8 * accuracy).all()
    assert needle.describe(cells).splitlines()[3].split() == "50% 100% (1.00) 100% (1.00) 0% (9.00)".split()  # noqa: SIM905


def test_the_command_prints_each_cell_and_draws_them(run, command, tmp_path):
    picture = tmp_path / "needle.png"
    printed = command(
        "eval", run, "--needle", picture, "--lengths=90,70", "--depths=0,100", "--trials=1", "--json"
    )
    cells = json.loads(printed)["needle"]
    assert [(cell["length"], cell["depth"]) for cell in cells] == [(70, 0), (70, 100), (90, 0), (90, 100)]
    assert all(cell["accuracy"] == 0 and cell["loss"] > 11.4 for cell in cells)  # it has never seen a digit
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--needle {}/n.txt", "must end in one of"),
        ("--needle {}/n.svg --lengths 8", "cannot hold the needle"),
        ("--needle {}/n.svg --depths 101", "from 0 to 100"),
        ("--needle {0}/n.svg --haystack {0}/empty.txt", "The haystack has no text"),
        ("--trials 3", "--trials has no effect without --needle"),
    ],
)
def test_mistakes_are_named(run, refusal, tmp_path, arguments, message):
    (tmp_path / "empty.txt").touch()
    assert message in refusal("eval", run, *arguments.format(tmp_path).split())
