"""Make Triton's interpreter several times faster on kernels that call many helpers."""

import dataclasses
import functools
from unittest import mock

import pytest


@pytest.fixture
def quick_interpreter(monkeypatch):
    """The interpreter walks all of `triton.language` on every call of a jitted helper, to patch it.

    Once for each module in a launch has the same effect. It also computes overflow checks for
    integer arithmetic, whose results it ignores.
    """
    from triton.runtime import interpreter

    launch, patch_language = interpreter.InterpretedFunction.run, interpreter._patch_lang

    @functools.wraps(launch)
    def launch_patching_once(*args, **kwargs):
        scopes = {}

        def patch_once(function):
            if function.__module__ not in scopes:
                scopes[function.__module__] = patch_language(function)
            return scopes[function.__module__]

        with mock.patch.object(interpreter, "_patch_lang", patch_once):
            return launch(*args, **kwargs)

    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter.InterpretedFunction, "run", launch_patching_once)
