"""Rendering a chat template as transformers does. A template is a user's input, so it runs in a sandbox."""

import json
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hydralm.common.errors import UserError
from hydralm.data.readers.conversations import Message

# ChatML.
DEFAULT_TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.role == "assistant" %}
{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}
{% else %}
{{ message.content }}<|im_end|>{% endif %}
{{ "\\n" }}{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
# Two of Unicode's noncharacters enclose what `{% generation %}` does.
ANSWER_START, ANSWER_END = "\ufdd1", "\ufdd2"
# The real date would give other tokens each day, and a run could not resume.
_TODAY = datetime(2025, 1, 1)


class TemplateFailure(UserError):
    pass


class Template:
    """`eod` is the name of the token that starts, ends and pads documents."""

    def __init__(self, source: str, eod: str) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        names = dict.fromkeys(("bos_token", "eos_token", "pad_token"), eod)
        functions = {"raise_exception": _refuse, "strftime_now": _TODAY.strftime}
        try:
            self._template = sandbox.from_string(source, names | functions)
        except TemplateSyntaxError as error:
            raise TemplateFailure(f"Line {error.lineno} of the chat template is invalid: {error}") from None

    def render(self, messages: Sequence[Message], prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant's next answer starts."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=prompt, tools=None, documents=None
            )
        except Exception as error:  # a template's expressions can raise anything
            raise TemplateFailure(f"The chat template failed: {error}") from None


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_enclose"), [], [], body, lineno=line)

    def _enclose(self, caller: Callable[[], str]) -> str:
        return ANSWER_START + caller() + ANSWER_END


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
