"""Each token of these corpora has an id of its own, so a repeat shows."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hydralm.data import Corpus, DataConfig, SourceConfig, prepare
from hydralm.data.order import advanced, rows_by_source

SIZE = 3000


@pytest.fixture(scope="module")
def blend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unique")
    for source in range(2):
        np.arange(source * SIZE, (source + 1) * SIZE, dtype="<u2").tofile(folder / f"{source}.bin")
    sources = [SourceConfig(path=str(folder / f"{source}.bin")) for source in range(2)]
    both = prepare(DataConfig(kind="indexed", blend=sources, cache_dir=str(folder / "cache")), 0)
    return lambda weights: Corpus([both._stores[s] for s in weights], [*weights.values()], both.tokenizer)


def read(blend, stages):
    """Each stage's batch, as a line of branches would read it."""
    position, batches = {}, []
    for weights, seq_len, seed, rows in stages:
        corpus = blend(weights)
        batches.append(corpus.train_samples(seq_len, seed, after=position, first_row=rows.start).batch(rows))
        position = advanced(position, corpus.shares, rows, seq_len, seed)
    return batches


def test_a_branch_without_a_change_reads_what_its_trunk_would(blend):
    weights = {0: 2, 1: 5}
    parts = read(blend, [(weights, 16, 3, rows) for rows in (range(37), range(37, 400), range(400, 700))])
    whole = blend(weights).train_samples(16, 3).batch(range(700))
    for field in range(3):
        assert np.array_equal(np.concatenate([part[field] for part in parts]), whole[field])


STAGES = st.tuples(
    st.sampled_from([{0: 1}, {1: 1}, {0: 3, 1: 1}, {1: 2, 0: 3}]),
    st.sampled_from([5, 8, 16, 37]),
    st.integers(0, 1),
    st.builds(lambda first, count: range(first, first + count), st.integers(0, 99), st.integers(1, 18)),
)


@settings(max_examples=60)
@given(st.lists(STAGES, min_size=2, max_size=4))
def test_no_change_of_blend_length_or_seed_repeats_a_token_or_joins_unrelated_text(blend, stages):
    batches = read(blend, stages)
    targets = np.concatenate([batch.targets.flatten() for batch in batches])
    assert len(set(targets)) == len(targets) and targets.min() >= 0
    for tokens, targets, doc_ids, _ in batches:
        assert ((tokens == targets - 1) | (tokens == 2 * SIZE)).all()
        joined = doc_ids.diff() == 0
        assert (targets.diff()[joined] == 1).all() and (tokens[:, 1:] == targets[:, :-1])[joined].all()


def test_a_branch_finishes_the_epoch_before_it_starts_another(blend):
    tokens = blend({0: 1}).train_tokens
    left = (tokens - 100 * 8) // 20
    trunk, rest, more = read(
        blend, [({0: 1}, 8, 0, range(100)), ({0: 1}, 20, 0, range(left)), ({0: 1}, 20, 0, range(50))]
    )
    seen = {*trunk.targets.flatten().tolist(), *rest.targets.flatten().tolist()}
    assert tokens - 20 < len(seen) == 800 + 20 * left
    assert len(set(more.targets.flatten().tolist())) == 1000


def test_longer_rows_come_unbroken_first(blend):
    _, longer = read(blend, [({0: 1}, 4, 0, range(200)), ({0: 1}, 16, 0, range(15))])
    opens = longer.doc_ids.diff() == 1
    assert (longer.tokens[:, 1:][opens] == 2 * SIZE).all()  # only where a document starts


def test_rows_are_counted_as_they_are_dealt(blend):
    sources = blend({0: 0.3, 1: 0.4}).train_samples(8, 0).batch(range(50)).targets[:, 0] // SIZE
    for rows in range(50):
        counts = np.bincount(sources[:rows], minlength=2).tolist()
        assert rows_by_source([Fraction(3, 7), Fraction(4, 7)], rows) == counts
