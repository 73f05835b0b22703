"""Finding a conversation in a record: a list of messages, as OpenAI or ShareGPT write it, or two columns."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Self

from hydralm.common.errors import UserError
from hydralm.data.config import SourceConfig
from hydralm.data.readers.reading import Reading, listed, plain_name

Message = dict[str, str]  # role and content

_USUAL_COLUMNS = ("messages", "conversations", "conversation")
_SYSTEM_COLUMN = "system"
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


class Conversation(str):
    """As a text, it is what was said. That trains a tokenizer and decides the split, as a document does."""

    messages: list[Message]
    place: str

    def __new__(cls, messages: list[Message], place: str) -> Self:
        conversation = super().__new__(cls, "\n".join(message["content"] for message in messages))
        conversation.messages, conversation.place = messages, place
        return conversation


class ConversationReading(Reading):
    def is_column(self, name: str) -> bool:
        return any(plain_name(name) in shape for shape in self._shapes())

    def columns(self, place: str, names: Iterable[str]) -> list[str]:
        """Those of the first shape that the names complete. A system prompt's comes first."""
        spelled = {plain_name(name): name for name in names}
        for shape in self._shapes():
            if spelled.keys() >= set(shape):
                return [spelled[name] for name in dict.fromkeys((_SYSTEM_COLUMN, *shape)) if name in spelled]
        raise self.missing_column(place, spelled.values())

    def missing_column(self, place: str, names: Iterable[str]) -> UserError:
        wanted = ", or ".join(" with ".join(map(repr, shape)) for shape in self._shapes())
        return UserError(
            f"{place} has no conversation in {wanted}. It has: {listed(names) or 'none'}. Set "
            f"{self.key}.column to a list of messages, or {self.key}.prompt_column and .completion_column."
        )

    def unwrapped(self, place: str, value: dict[str, Any]) -> list[object]:
        """Also opens pandas' {"messages": {"0": […], …}}."""
        if not any(map(self.is_column, value)):
            return super().unwrapped(place, value)
        if all(isinstance(column, dict) and all(map(str.isdigit, column)) for column in value.values()):
            rows = dict.fromkeys(row for column in value.values() for row in column)
            return [{name: column.get(row) for name, column in value.items()} for row in rows]
        return [value]

    def records(self, name: str, unit: str, records: Iterable[tuple[int, object]]) -> Iterator[str]:
        for number, record in records:
            place = f"{name}, {unit} {number}"
            messages = self._messages(place, record)
            while messages and messages[-1]["role"] != "assistant":  # nothing after the last answer is scored
                messages.pop()
            if not messages:
                self.skipped["conversations without an answer"] += 1
            elif any(m["role"] in ("user", "assistant") and not m["content"].strip() for m in messages):
                self.skipped["conversations with an empty turn"] += 1
            elif self.is_usable(place, conversation := Conversation(messages, place)):
                yield conversation

    def document(self, place: str, value: object) -> str | None:
        raise UserError(
            f"{place} is plain text, and not a conversation. Use JSON, JSON Lines, CSV or Parquet, or set "
            f"{self.key}.format."
        )

    def _shapes(self) -> list[tuple[str, ...]]:
        config = self.config
        if config.column != SourceConfig.column:
            return [(plain_name(config.column),)]
        pair = plain_name(config.prompt_column), plain_name(config.completion_column)
        is_usual = pair == (SourceConfig.prompt_column, SourceConfig.completion_column)
        return [*((name,) for name in _USUAL_COLUMNS if is_usual), pair]

    def _messages(self, place: str, record: object) -> list[Message]:
        if not isinstance(record, dict):
            return _listed_messages(place, record)
        values = [record[name] for name in self.columns(place, record)]
        system = values.pop(0) if _SYSTEM_COLUMN in map(plain_name, record) and len(values) > 1 else None
        if len(values) == 1:
            messages = _listed_messages(place, values[0])
        else:
            messages = []
            for role, value in zip(("user", "assistant"), values, strict=True):
                is_list = isinstance(value, list)
                messages += _listed_messages(place, value) if is_list else [_message(place, role, value)]
        if system and not any(message["role"] == "system" for message in messages):
            messages.insert(0, _message(place, "system", system))
        return messages


def _listed_messages(place: str, value: object) -> list[Message]:
    if isinstance(value, str):  # as in a table's cell
        try:
            value = json.loads(value.strip() or "null")
        except (ValueError, RecursionError):
            raise _unexpected(place, "a list of messages in JSON", value) from None
    if not isinstance(value, list | None):
        raise _unexpected(place, "a list of messages", value)
    messages = []
    for number, item in enumerate(value or [], 1):
        here = f"{place}, message {number}"
        fields = {plain_name(name): field for name, field in item.items()} if isinstance(item, dict) else {}
        if fields.get("tool_calls") or fields.get("function_call"):
            raise UserError(f"{here} calls a tool. Write the call into its content, as the model should.")
        role, content = ("from", "value") if "from" in fields else ("role", "content")
        if role not in fields or content not in fields:
            raise _unexpected(here, "role and content, or from and value", item)
        messages.append(_message(here, fields[role], fields[content]))
    return messages


def _message(place: str, role: object, content: object) -> Message:
    if plain_name(str(role)) not in _ROLES:
        raise _unexpected(place, f"one of the roles {', '.join(_ROLES)}", role)
    parts = content if isinstance(content, list) else [] if content is None else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise _unexpected(place, "text", content)
    text = "".join(map(str, texts)).replace("\r\n", "\n").replace("\r", "\n")
    return {"role": _ROLES[plain_name(str(role))], "content": text}


def _unexpected(place: str, expected: str, found: object) -> UserError:
    return UserError(f"{place}: expected {expected}, and found {repr(found)[:80]}.")
