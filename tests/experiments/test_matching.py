from dataclasses import replace

import pytest
import torch

from hydralm.common.settings import SettingError
from hydralm.config.overrides import flatten, load_config
from hydralm.experiments.matching import TOLERANCE, matched
from hydralm.model.costs import flops_per_token, size_of
from hydralm.model.stack import meta_model

COSTS = {
    "active_parameters": lambda model: size_of(model).active_parameters,
    "flops": lambda model: flops_per_token(model, 2048),
}


def cost(config):
    return COSTS[config.match.by](meta_model(config.model, config.kernels, torch.device("cpu")))


def with_pattern(config, pattern):
    return replace(config, model=replace(config.model, pattern=pattern))


@pytest.mark.parametrize("by", COSTS)
@pytest.mark.parametrize(
    ("pattern", "resized"), [("*-*-", {"mlp"}), ("RERE", {"moe"}), ("R-*E", {"mlp", "moe"})]
)
def test_only_the_feed_forward_layers_change_to_meet_the_reference(by, pattern, resized):
    reference = load_config(
        [
            "~model",
            "model.m2rnn={heads:24,key_dim:32}",
            f"match.by={by}",
            "model.pattern=MEME",
            "train.seq_len=2048",
        ]
    )
    arm = with_pattern(reference, pattern)
    result = matched(arm, reference)
    assert abs(cost(arm) / cost(reference) - 1) > TOLERANCE
    assert cost(result) == pytest.approx(cost(reference), rel=0.003)
    assert {key.split(".")[1] for key, v in flatten(result).items() if v != flatten(arm)[key]} == resized
    assert result.model.moe.width % 64 == 0


def test_a_model_that_is_on_target_is_left_alone():
    config = load_config(["match.by=active_parameters", "model.pattern=*-", "model.mlp.width=101"])
    assert matched(config, config) == config


def test_another_size_can_be_the_one_to_change():
    target = ["match.by=active_parameters", "match.target=5e6", "match.adjust=[model.m2rnn.heads]"]
    config = load_config([*target, "model.pattern=R-"])
    result = matched(config, None)
    assert cost(result) == pytest.approx(5e6, rel=0.003)
    assert result.model.mlp == config.model.mlp


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["match.target=1000", "train.seq_len=8"], "asks for 1,000, and the nearest"),
        (["match.target=1e8"], "needs train.seq_len"),
        (["match.target=1e8", "match.adjust=[optim.lr]"], "match.adjust=optim.lr"),
        (["match.target=1e8", "init_from=run"], "init_from"),
        ([], "needs something to match"),
    ],
)
def test_a_match_that_cannot_be_made_is_refused(overrides, message):
    with pytest.raises(SettingError, match=message):
        matched(load_config(["match.by=flops", "model.pattern=*-", *overrides]), None)
