import pytest

from hydralm.common.errors import UserError
from hydralm.config.overrides import flatten, load_config
from hydralm.config.schema import RunConfig
from tests.experiments.report_support import (
    SWEEP,
    arm_names,
    column,
    edit_description,
    summarise,
    write_arm,
    write_run,
)
from tests.experiments.support import write_job

ALL_TORCH = {f"kernels.{op}": "torch" for op in flatten(RunConfig().kernels)}
DENSE = {"model.name": "dense", "model.pattern": "*-"}


@pytest.mark.parametrize(
    ("arms", "expected"),
    [
        ([ALL_TORCH, {}, {"kernels.mhc": "torch"}], ["kernels=torch", "kernels=auto", "kernels.mhc=torch"]),
        ([{}, {"train.recompute": ["moe", "mlp"]}], ["train.recompute=[]", "train.recompute=[moe,mlp]"]),
        ([{}, DENSE], ["model.name=custom", "model.name=dense"]),
        (
            [DENSE | {"model.mlp.width": 8}, DENSE | {"model.mlp.width": 16}, {}],
            [
                "model.name=dense model.mlp.width=8",
                "model.name=dense model.mlp.width=16",
                "model.name=custom model.mlp.width=768",
            ],
        ),
    ],
)
def test_labels_say_what_differs_as_a_user_would(arms, expected):
    for settings in arms:
        write_arm(settings, 2.0)
    assert arm_names() == expected


def test_a_swept_preset_stands_for_all_that_it_sets():
    sweeps = [
        ["model=hydra", "model.depth=2", "optim=muon"],
        ["model=transformer", "model.depth=4", "optim=adamw"],
    ]
    for swept in sweeps:
        config = load_config(swept)
        write_run({"model": config.model, "optim": config.optim}, 2.0, swept=["seed=0", *swept], steps=5)
    assert arm_names() == [" ".join(swept) for swept in sweeps]
    for baseline in ("model=transformer", "optim.name=adamw", "model.name=transformer_d4"):
        assert column(summarise(baseline)[0]["differences"], "arm") == [" ".join(sweeps[0])]


def test_a_difference_that_was_not_swept_is_still_named():
    write_run({"model.norm": "rmsnorm", "train.steps": 5}, 2.0, swept=["model.norm=rmsnorm"])
    write_run({"model.norm": "layernorm", "train.steps": 9}, 2.0, swept=["model.norm=layernorm"])
    assert arm_names() == ["model.norm=rmsnorm train.steps=5", "model.norm=layernorm train.steps=9"]


def test_lone_runs_are_not_labelled_by_the_defaults_that_followed():
    write_run({"model.width": 128, "train.steps": 20, "train.batch_size": None, "train.seq_len": None}, 2.0)
    write_run({"model.width": 256, "train.steps": 300, "train.batch_size": None, "train.seq_len": None}, 2.0)
    assert arm_names() == ["model.width=128 train.steps=20", "model.width=256 train.steps=300"]
    assert {"optim.warmup_steps", "eval.every"} < set(column(summarise()[0]["settings"], "setting"))


def test_a_default_that_the_user_varied_is_in_the_label():
    write_run({"model.norm": "rmsnorm", "train.tokens": 2048, "train.batch_size": 4}, 2.0)
    write_run({"model.norm": "layernorm", "train.tokens": 2048, "train.batch_size": 8}, 2.0)
    assert arm_names() == ["model.norm=rmsnorm train.batch_size=4", "model.norm=layernorm train.batch_size=8"]


def test_matched_sizes_are_not_in_the_label():
    for pattern, width in (("*-", 800), ("M-", 640)):
        write_run({"model.pattern": pattern, "model.mlp.width": width, "match.by": "flops"}, 2.0, steps=5)
    assert arm_names() == ["model.pattern=*-", "model.pattern=M-"]


def test_the_reference_of_a_match_separates_arms_and_is_not_shown():
    for reference in ("0a1b", "2c3d"):
        edit_description(write_job(SWEEP, {}, 2.0), **{"match.reference": reference})
    assert arm_names() == ["model.name=custom (1)", "model.name=custom (2)"]


@pytest.mark.parametrize(("key", "value"), [("logger.name", "none"), ("train.memory_cap_gib", 12)])
def test_an_incidental_setting_separates_arms_only_if_it_was_swept(key, value):
    write_run({"seed": 0}, 2.0, swept=["seed=0"], steps=5)
    write_run({"seed": 1, key: value}, 2.0, swept=["seed=1"], steps=5)
    assert column(summarise()[0]["arms"], "seeds") == ["2"]
    write_run({"seed": 0, key: value}, 2.0, swept=["seed=0", f"{key}={value}"], steps=5)
    assert arm_names()[1:] == [f"{key}={value}"]


def test_arms_can_be_named_in_whole_or_in_part():
    for norm in ("rmsnorm", "layernorm"):
        for width in (64, 128):
            write_arm({"model.norm": norm, "model.width": width}, 2.0)
    names = [("model.norm=rmsnorm", "RMS"), ("model.norm=layernorm model.width=128", "Wide, layer norm")]
    assert arm_names(names) == [
        "model.width=64 RMS",
        "model.width=128 RMS",
        "model.width=64 model.norm=layernorm",
        "Wide, layer norm",
    ]
    assert "Wide, layer norm" not in column(
        summarise("Wide, layer norm", names=names)[0]["differences"], "arm"
    )
    with pytest.raises(UserError, match="fits none of the arms"):
        arm_names([("model.width=7", "odd")])
    with pytest.raises(UserError, match="gives 2 arms the name"):
        arm_names([("model.width=64", "same"), ("model.width=128", "same")])
