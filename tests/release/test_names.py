"""The public names take the arguments that they took. New parameters must be optional."""

import builtins
import importlib
import pkgutil

import pytest

from hydralm import layers
from tests.release.support import STORED, parameters_of, read_json

API = read_json(STORED / "api.json")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def assert_takes(function, released):
    now = parameters_of(function)
    places = {name: place for place, (name, _, _) in enumerate(now)}
    for place, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            assert kind in [kind for _, kind, _ in now], f"*{name} is gone"
            continue
        assert name in places, f"{name} is gone"
        _, kind_now, default_now = now[places[name]]
        assert kind_now in (kind, "POSITIONAL_OR_KEYWORD"), f"{name} is now {kind_now}"
        assert kind not in POSITIONAL or places[name] == place, f"{name} has moved"
        assert default in (None, default_now), f"the default of {name} was {default}"
    required = {name for name, kind, default in now if default is None and not kind.startswith("VAR_")}
    assert required <= {name for name, _, _ in released}


@pytest.mark.parametrize("module", API["modules"])
def test_a_module_lists_the_names_it_listed(module):
    assert set(API["modules"][module]) <= set(importlib.import_module(module).__all__)


@pytest.mark.parametrize("name", API["parameters"])
def test_a_name_takes_the_arguments_it_took(name):
    assert_takes(pkgutil.resolve_name(name), API["parameters"][name])


def test_the_methods_of_a_junction_and_a_router_take_the_arguments_they_took():
    junction = layers.make_junction(32, layers.StreamsConfig(), layers.Norm(32))
    router = layers.MoE(32, layers.MoEConfig()).router
    for method in (junction.read, junction.write, router.rebalance):
        assert_takes(method, API["methods"][method.__name__])


@pytest.mark.parametrize("name", API["errors"])
def test_an_error_is_caught_as_it_was(name):
    assert issubclass(pkgutil.resolve_name(name), getattr(builtins, API["errors"][name]))
