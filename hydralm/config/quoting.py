"""Quotes for the values of text settings, where Hydra's grammar would change them or refuse them.

Unquoted, it reads 1.10 as the number 1.1, and allows neither ~ nor any letter outside ASCII.
"""

import dataclasses
import functools
import re
import types
from typing import Any, get_args, get_origin, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from hydralm.config.schema import RunConfig
from hydralm.data import SourceConfig

QUOTED = "|".join(rf"{quote}(?:\\.|[^{quote}\\])*{quote}" for quote in "'\"")
# One of the values between commas. A comma inside quotes or brackets, or after a backslash, divides none.
CHOICE = re.compile(rf"(?:{QUOTED}|\{{[^{{}}]*\}}|\[[^\[\]]*\]|\([^()]*\)|\\.|[^,])+", re.DOTALL)
# A plain entry of a dictionary, as in {path:~/a,weight:2}. Quotes and interpolations match, to be skipped.
ENTRY = re.compile(
    rf"""{QUOTED}|\$\{{[^}}]*\}}|(?<=[{{,])(\s*(\w+)\s*:\s*)((?:\\.|[^\\,'"\[\]{{}}])+?)(?=\s*[,}}])"""
)


def quoted(argument: str) -> str:
    """KEY=VALUE, unchanged unless Hydra would not hand a text setting the value as it was typed."""
    key, _, value = argument.partition("=")
    hint: Any = functools.reduce(_member, key.lstrip("+").split("."), RunConfig)
    if not value or hint is None:
        return argument
    if hint is SourceConfig and not value.startswith("{"):  # a validation set, given by its path alone
        hint = str
    if hint is not str:
        return f"{key}={ENTRY.sub(functools.partial(_quoted_entry, hint), value)}"
    # Hydra's choice() drops the quotes of its values, and a plain list keeps them.
    listed = call[1] if (call := re.fullmatch(r"choice\((.*)\)", value)) else value
    choices = CHOICE.findall(listed)
    if ",".join(choices) != listed:  # not a list, as in data.delimiter=,
        choices = [value]
    elif len(choices) > 1:
        choices = [choice.strip() for choice in choices]
    safe = [_quoted_text(choice) for choice in choices]
    return argument if safe == choices else f"{key}={','.join(safe)}"


def _quoted_entry(hint: Any, entry: re.Match[str]) -> str:
    if entry[2] is None or _member(hint, entry[2]) is not str:
        return entry[0]
    return entry[1] + _quoted_text(entry[3])


def _quoted_text(text: str) -> str:
    try:
        value = OverridesParser.create().parse_overrides([f"key={text}"])[0].value()
    except HydraException:
        kept = text.startswith(("'", '"'))  # quotes that do not close are a mistake
    else:
        kept = not isinstance(value, int | float) or (not isinstance(value, bool) and str(value) == text)
    return text if kept else QuotedString(text, Quote.single).with_quotes()


@functools.cache
def _member(hint: Any, name: str) -> Any:
    """The type of the setting `name` in a section, or in each entry of a list. None if it has none."""
    if get_origin(hint) is list:
        hint = get_args(hint)[0]
    if get_origin(hint) is dict:
        member = get_args(hint)[1]
    else:
        member = get_type_hints(hint).get(name) if dataclasses.is_dataclass(hint) else None
    optional = isinstance(member, types.UnionType) and get_args(member)[1:] == (types.NoneType,)
    return get_args(member)[0] if optional else member
