import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hydralm.common.settings import SettingError
from hydralm.inference.sampling import NO_TOKEN, ConstrainedSampling, Sampling, choose_tokens

DRAWS = 2000


def probabilities(logits, sampling):
    ranked = sorted(range(len(logits)), key=lambda token: -logits[token])[: sampling.top_k]
    weights = {token: math.exp(logits[token] / sampling.temperature) for token in ranked}
    kept = {}
    for token, weight in weights.items():
        if sum(kept.values()) < sampling.top_p * sum(weights.values()):
            kept[token] = weight
    return [kept.get(token, 0) / sum(kept.values()) for token in range(len(logits))]


@settings(max_examples=40)
@given(
    st.lists(st.integers(-40, 40).map(lambda n: n / 8), min_size=1, max_size=12, unique=True),
    st.builds(
        Sampling, st.floats(0.1, 5), st.none() | st.integers(1, 14), st.just(1.0) | st.floats(0.01, 0.99)
    ),
)
def test_even_draws_give_each_token_its_probability(logits, sampling):
    draws = torch.arange(DRAWS, dtype=torch.float64) / DRAWS
    tokens = choose_tokens(torch.tensor(logits).expand(DRAWS, -1), draws, sampling)
    shares, expected = (
        tokens.bincount(minlength=len(logits)) / DRAWS,
        torch.tensor(probabilities(logits, sampling)),
    )
    assert (shares - expected).abs().max() <= 1.01 / DRAWS
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(1e-30), Sampling(top_k=1), Sampling(top_p=1e-9)])
def test_the_extremes_take_the_likeliest_token(sampling):
    logits, draws = torch.randn(50, 30), torch.linspace(0, 1 - 2**-53, 50, dtype=torch.float64)
    assert torch.equal(choose_tokens(logits, draws, sampling), logits.argmax(-1))


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(), Sampling(top_k=2, top_p=0.5)])
def test_logits_that_are_not_finite_give_no_token(sampling):
    logits = torch.tensor([[0, math.nan, 0], [0, math.inf, 0], [-math.inf, -math.inf, 0]])
    assert choose_tokens(logits, torch.zeros(3).double(), sampling).tolist() == [NO_TOKEN, NO_TOKEN, 2]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", math.nan),
        ("top_k", 0),
        ("top_p", 0),
        ("top_p", 1.5),
        ("seed", -1),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(SettingError, match=f"{name}={value}"):
        Sampling(**{name: value})


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, {1, 3}), ({"top_k": 3}, {1, 3}), ({"top_p": 0.5}, {1}), ({"temperature": 0}, {1})],
)
def test_banned_tokens_are_removed_before_the_other_filters(options, expected):
    logits, draws = torch.tensor([9.0, 1, 8, 0, 7]).expand(50, -1), torch.arange(50).double() / 50
    sampling = ConstrainedSampling(**options, banned=logits > 5)
    assert set(choose_tokens(logits, draws, sampling).tolist()) == expected
