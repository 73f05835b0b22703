"""From messages to tokens, and which of them are the assistant's.

Only the template may write special tokens. So a message is escaped before it is rendered, and the
rendering is cut at each special token that is not escaped. The text between them is encoded as any other.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.settings import require
from hydralm.data.readers.conversations import Conversation, Message
from hydralm.data.templates import ANSWER_END, ANSWER_START, DEFAULT_TEMPLATE, Template, TemplateFailure
from hydralm.data.tokenizer import Tokenizer

_ESCAPE = "\ufdd0"  # a noncharacter, which makes the next character plain text
_ESCAPED = re.compile(f"{_ESCAPE}(.)", re.DOTALL)
_LOOKS_SPECIAL = re.compile(r"<\|[\w.-]+\|>")
_START_WITH_EOD = "{{ bos_token }}{# Every document starts with this token. #}\n"
_ROLES_OF_A_TRIAL = ("user", "assistant", "user", "assistant")


class _Piece(NamedTuple):
    """A special token, or text. The characters from each even one of `edges` to the next are scored."""

    content: int | str
    edges: list[int]


def chat_tokenizer(tokenizer: Tokenizer, template: str | None, special_tokens: Sequence[str]) -> Tokenizer:
    """`tokenizer` with the template, or its own or the default one, and the special tokens that it lacks."""
    source = template or tokenizer.chat_template or DEFAULT_TEMPLATE
    compiled = Template(source, tokenizer.eod_name)
    written = compiled.render(_trial(_ROLES_OF_A_TRIAL), prompt=True)
    with suppress(TemplateFailure):  # some templates refuse this role
        written += compiled.render(_trial(["system", *_ROLES_OF_A_TRIAL]))
    for name in special_tokens:
        usable = name in tokenizer.special_tokens.values() or (name.strip() and not tokenizer.has_token(name))
        require(bool(usable), "data.special_tokens", repr(name), "is blank, or is an ordinary token already")
    grown = tokenizer.with_special_tokens([*_LOOKS_SPECIAL.findall(written), *special_tokens])
    grown.chat_template = source
    return grown


class ChatFormat:
    """A tokenizer's chat template. `end_of_turn` is the token with which the assistant ends an answer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.chat_template is None:
            raise UserError("This model has no chat template. Fine-tune it first, with data=chat.")
        self._plain = tokenizer.for_fragments()
        self._eod_name = tokenizer.eod_name
        self._template = Template(tokenizer.chat_template, self._eod_name)
        self._ids = {name: token for token, name in tokenizer.special_tokens.items()}
        self._ids[self._eod_name] = tokenizer.eod
        self._strip_left = tokenizer.tokens_that_strip("lstrip")
        self._strip_right = tokenizer.tokens_that_strip("rstrip")
        tokens = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True)))
        marks = ANSWER_START + ANSWER_END
        self._to_escape = re.compile(f"(?={tokens}|[{_ESCAPE}{marks}])")
        self._cuts = re.compile(rf"{_ESCAPE}.|(?P<mark>[{marks}])|(?P<token>{tokens})|(?P<end>\Z)", re.DOTALL)
        self._marks = re.compile(f"({_ESCAPE}.)|[{marks}]", re.DOTALL)

        trial = self._template.render(_trial(_ROLES_OF_A_TRIAL))
        self._has_tags = ANSWER_START in trial
        # transformers puts nothing before a rendering, so its copy of the template has to.
        self.source = _START_WITH_EOD * (not trial.startswith(self._eod_name)) + tokenizer.chat_template
        after_answer = trial.partition("assistant1")[2].partition("user2")[0]
        ends = (piece.content for piece in self._pieces(after_answer) if isinstance(piece.content, int))
        if (end := next(ends, None)) is None:
            raise UserError(
                "The chat template must write each message, and a special token after each answer. Write "
                "{{ eos_token }} there, or name the template's own tokens in data.special_tokens."
            )
        self.end_of_turn: int = end
        self.stop_tokens = list(dict.fromkeys([tokenizer.eod, end]))

    def escaped(self, text: str) -> str:
        return self._to_escape.sub(_ESCAPE, text)

    def prompt(self, messages: Sequence[Message]) -> str:
        """The escaped text after which the assistant gives its next answer."""
        return self._marks.sub(r"\1", self._render(messages, prompt=True))

    def encode(self, rendering: str) -> list[int]:
        ((tokens, _),) = self._encode([self._pieces(rendering)])
        return tokens.tolist()

    def encode_conversations(self, batch: Sequence[Conversation]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each, the tokens after the first `eod` and up to the last scored one, and which are scored."""
        encoded = []
        for each, (tokens, scored) in zip(batch, self._encode(map(self._marked_pieces, batch)), strict=True):
            if not scored[1:].any():
                raise UserError(f"{each.place}: the chat template leaves none of its tokens to score.")
            end = np.flatnonzero(scored)[-1] + 1
            encoded.append((tokens[1:end], scored[1:end]))
        return encoded

    def warn_if_endless(self) -> None:
        ((tokens, scored),) = self.encode_conversations([Conversation(_trial(_ROLES_OF_A_TRIAL), "A trial")])
        if self.end_of_turn not in tokens[scored]:
            console.print(
                "warning: the chat template's {% generation %} tags leave out the token that ends an "
                "answer, so the model will not learn to stop."
            )

    def _render(self, messages: Sequence[Message], prompt: bool = False) -> str:
        escaped = [message | {"content": self.escaped(message["content"])} for message in messages]
        return self._eod_name + self._template.render(escaped, prompt).removeprefix(self._eod_name)

    def _marked_pieces(self, conversation: Conversation) -> list[_Piece]:
        try:
            messages = conversation.messages
            return self._pieces(self._render(messages) if self._has_tags else self._marked(messages))
        except TemplateFailure as error:
            raise UserError(f"{conversation.place}: {error}") from None

    def _marked(self, messages: Sequence[Message]) -> str:
        """Without tags, an answer runs from the end of its prompt through the next stop token."""
        text, parts, done = self._render(messages) + self._eod_name, [], 0
        for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = self._render(messages[:index], prompt=True).removesuffix(" ")  # it joins the next word
            if len(prompt) < done or not text.startswith(prompt):
                raise TemplateFailure(
                    f"The chat template's prompt for message {index + 1} is not how it starts the whole "
                    "conversation. Put {% generation %} and {% endgeneration %} around its answers."
                )
            cuts = self._cuts.finditer(text, len(prompt))
            end = next(cut.end() for cut in cuts if self._ids.get(cut["token"]) in self.stop_tokens)
            parts += [text[done : len(prompt)], ANSWER_START, text[len(prompt) : end], ANSWER_END]
            done = end
        return "".join(parts)

    def _pieces(self, rendering: str) -> list[_Piece]:
        pieces: list[_Piece] = []
        text, edges, done = "", list[int](), 0
        for cut in (cut for cut in self._cuts.finditer(rendering) if cut.lastgroup):
            text, done = text + _ESCAPED.sub(r"\1", rendering[done : cut.start()]), cut.end()
            if pieces and pieces[-1].content in self._strip_right:
                text = text.lstrip()
            if cut["mark"]:
                edges.append(len(text))
            elif cut["token"]:
                token, still_open = self._ids[cut["token"]], [0] * (len(edges) % 2)
                text = text.rstrip() if token in self._strip_left else text
                pieces += [_Piece(text, edges), _Piece(token, still_open)]
                text, edges = "", list(still_open)
        return [*pieces, _Piece(text, edges)]

    def _encode(self, renderings: Iterable[list[_Piece]]) -> list[tuple[np.ndarray, np.ndarray]]:
        """An edge inside a token scores that token. It is found by also encoding the text up to the edge."""
        batch = list(renderings)
        wanted = {
            content[:end]: None
            for pieces in batch
            for content, edges in pieces
            if isinstance(content, str)
            for end in (*edges, None)
        }
        ids_of = dict(zip(wanted, self._plain.encode_batch(list(wanted)), strict=True))
        encoded = []
        for pieces in batch:
            tokens, marks = [], []
            for content, edges in pieces:
                ids = ids_of[content] if isinstance(content, str) else np.array([content])
                scored = np.zeros(len(ids), bool)
                for number, edge in enumerate(edges):
                    before = ids_of[content[:edge]] if isinstance(content, str) else ids[:0]
                    same = int(np.append(before[: len(ids)] == ids[: len(before)], False).argmin())
                    is_start = number % 2 == 0
                    scored[same + (not is_start and same < len(before)) :] = is_start
                tokens.append(ids.astype(np.int64))
                marks.append(scored)
            encoded.append((np.concatenate(tokens), np.concatenate(marks)))
        return encoded


def _trial(roles: Sequence[str]) -> list[Message]:
    return [{"role": role, "content": f"{role}{number}"} for number, role in enumerate(roles)]
