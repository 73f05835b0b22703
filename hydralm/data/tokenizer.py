"""The tokenizer: text to ids and back, and its files."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, SupportsInt

import numpy as np
import tokenizers

from hydralm.common.errors import UserError
from hydralm.common.files import write_atomically
from hydralm.data.bpe import EOD_TOKEN, byte_spellings

FORMAT_VERSION = 1
SPEC_FILE = "tokenizer.json"
VOCABULARY_FILE = "vocabulary.json"
GROWTH_MULTIPLE = 64  # the head's matrix products are fastest at such sizes

# Case, white space, a control character, and what each Unicode normal form would change.
_PROBE = "Aa  b\t\n\n c\x1b \xe9 e\u0301 \ufb01\xa0\xb2 日本 🙂 z"


class Tokenizer:
    """A vocabulary with an end-of-document token. Text that spells a special token stays text.

    `spec` is the text of a Hugging Face tokenizer.json. Without one, as for token files whose
    tokenizer is unknown, there are only ids: enough to train, but not to encode text.
    """

    def __init__(self, spec: str | None, vocab_size: int, eod: int, chat_template: str | None = None) -> None:
        self.chat_template = chat_template  # not in the fingerprint, since no text's tokens depend on it
        self.spec = spec
        self.vocab_size = vocab_size
        self.eod = eod

    @classmethod
    def from_spec(cls, spec: str, eod_tokens: Iterable[str]) -> "Tokenizer":
        """Documents end with the first of `eod_tokens` in the vocabulary, or else with a new id."""
        engine = _Engine(spec)
        eod = next((engine.vocab[token] for token in eod_tokens if token in engine.vocab), engine.size)
        return cls(spec, max(engine.size, eod + 1), eod)

    @classmethod
    def load(cls, folder: str | Path) -> "Tokenizer":
        folder = Path(folder)
        try:
            saved = json.loads((folder / VOCABULARY_FILE).read_bytes())
            if saved["format_version"] != FORMAT_VERSION:
                raise UserError(
                    f"The tokenizer in {folder} has format version {saved['format_version']}, and this "
                    f"hydralm reads version {FORMAT_VERSION}. Upgrade hydralm."
                )
            spec = (folder / SPEC_FILE).read_bytes().decode() if saved["has_text"] else None
            tokenizer = cls(spec, saved["vocab_size"], saved["eod"], saved.get("chat_template"))
            if tokenizer.fingerprint != saved["fingerprint"]:
                raise ValueError("its files have changed since they were saved")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"The tokenizer in {folder} is missing or damaged: {error}.") from error
        return tokenizer

    def save(self, folder: str | Path) -> None:
        """Replaces a tokenizer that was saved here before, but no other file of the same names."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        spec_file = folder / SPEC_FILE
        if (folder / VOCABULARY_FILE).exists() and not holds_saved_vocabulary(folder):
            raise _in_the_way(folder / VOCABULARY_FILE)
        if _holds_saved_spec(folder):
            if self.spec is None:
                spec_file.unlink()
        elif self.spec is not None and spec_file.exists() and spec_file.read_bytes() != self.spec.encode():
            raise _in_the_way(spec_file)
        if self.spec is not None:
            write_atomically(spec_file, self.spec)
        saved = {
            "format_version": FORMAT_VERSION,
            "vocab_size": self.vocab_size,
            "eod": self.eod,
            "has_text": self.has_text,
            "fingerprint": self.fingerprint,
        }
        if self.chat_template is not None:
            saved["chat_template"] = self.chat_template
        write_atomically(folder / VOCABULARY_FILE, json.dumps(saved, indent=2) + "\n")

    @property
    def has_text(self) -> bool:
        return self.spec is not None

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal tokenizers, however their JSON is laid out."""
        content = [self.spec and json.loads(self.spec), self.vocab_size, self.eod]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone. A model expects `eod` before a document's first token."""
        return self.encode_batch([text])[0].tolist()

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """Encodes on all cores."""
        return [_ids(encoding) for encoding in self._engine.encode_batch(texts)]

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        """The text without special tokens, or the ids as numbers when there are only ids."""
        kept = [token for token in map(int, ids) if token != self.eod]
        if not self.has_text:
            return " ".join(map(str, kept))
        if not self._engine.has_byte_fallback:
            return self._engine.decode([token for token in kept if token < self._engine.size])
        # For one broken character, the library replaces every byte token next to it.
        text = self.spell(kept).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def spell(self, ids: Iterable[int]) -> bytes:
        """The bytes that the tokens stand for, with the space that the tokenizer may have put first."""
        return b"".join(self.spellings[token] for token in ids if token < self.vocab_size)

    def has_token(self, token: str) -> bool:
        return token in self._engine.vocab

    def with_special_tokens(self, names: Iterable[str]) -> "Tokenizer":
        """A copy with those that it lacks. Their ids follow the old ones, and spare ids may follow theirs."""
        new = [name for name in dict.fromkeys([self.eod_name, *names]) if not self.has_token(name)]
        if new in ([], [self.eod_name]):
            return Tokenizer(self.spec, self.vocab_size, self.eod, self.chat_template)
        spec = json.loads(self.spec or "{}")
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
        added = [{"id": token, "content": name, **flags} for token, name in enumerate(new, self._engine.size)]
        spec["added_tokens"] = [*self._added_tokens.values(), *added]
        size = self._engine.size + len(new)
        size = self.vocab_size if size <= self.vocab_size else size + -size % GROWTH_MULTIPLE
        return Tokenizer(json.dumps(spec, ensure_ascii=False), size, self.eod, self.chat_template)

    def for_fragments(self) -> "Tokenizer":
        """A copy for text that follows a special token, where some tokenizers add no space."""
        spec = self.spec and re.sub(r'("prepend_scheme":\s*)"first"', r'\1"never"', self.spec)
        return self if spec == self.spec else Tokenizer(spec, self.vocab_size, self.eod)

    def tokens_that_strip(self, side: Literal["lstrip", "rstrip"]) -> set[int]:
        """The added tokens that take in the white space on that side of them."""
        return {token["id"] for token in self._added_tokens.values() if token.get(side)}

    @cached_property
    def eod_name(self) -> str:
        return next((name for name, token in self._engine.vocab.items() if token == self.eod), EOD_TOKEN)

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The names of the tokens that stand for no text, by id."""
        return {token["id"]: name for name, token in self._added_tokens.items() if token["special"]}

    @cached_property
    def _added_tokens(self) -> dict[str, dict[str, Any]]:
        return {token["content"]: token for token in json.loads(self.spec or "{}").get("added_tokens") or []}

    @cached_property
    def spellings(self) -> list[bytes]:
        """The bytes of each id. They are empty for special tokens, and where the tokenizer does not say."""
        known = self._engine.spellings() if self.has_text else {}
        return [b"" if token == self.eod else known.get(token, b"") for token in range(self.vocab_size)]

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of UTF-8 each id stands for: all 0 unless the tokenizer can spell any byte."""
        if self.has_text and (self._engine.is_byte_level or self._engine.has_byte_fallback):
            return np.array([len(spelling) for spelling in self.spellings], np.int64)
        return np.zeros(self.vocab_size, np.int64)

    @cached_property
    def adds_space(self) -> bool:
        """Whether a space is put before a text's first word, as in Llama's tokenizer."""
        return self.has_text and self.spell(self.encode("a")).startswith(b" ")

    @cached_property
    def keeps_text(self) -> bool:
        """Whether a sample of awkward text comes back unchanged."""
        if not self.token_bytes.any():
            return False
        return self.spell(self.encode(_PROBE)) == b" " * self.adds_space + _PROBE.encode()

    @cached_property
    def _engine(self) -> "_Engine":
        if self.spec is None:
            raise UserError(
                "This model was trained on token files without a tokenizer, so it cannot read text. "
                "Train with data.tokenizer set to the tokenizer that made those files."
            )
        return _Engine(self.spec)


class _Engine:
    """One face for `tokenizers` 0.x, which encodes directly, and 1.x, which compiles first."""

    encode_batch: Callable[[list[str]], list[Any]]

    def __init__(self, spec: str) -> None:
        self.spec = json.loads(spec) | {"padding": None, "truncation": None}
        self.added = self.spec.get("added_tokens") or []
        self.is_byte_level = '"ByteLevel"' in json.dumps(self.spec.get("decoder"))
        self.has_byte_fallback = bool(self.spec["model"].get("byte_fallback")) and not self.is_byte_level
        renamed = _hide_special_pieces(self.spec["model"], self.added)
        library: Any = tokenizers.Tokenizer.from_str(json.dumps(self.spec))
        if hasattr(library, "compile"):
            library = library.compile()
            encode_batch = partial(library.encode_batch, encode_special_tokens=True)
        else:
            library.encode_special_tokens = True
            encode_batch = library.encode_batch_fast
        self.encode_batch = partial(encode_batch, add_special_tokens=False)
        self.decode: Callable[[list[int]], str] = library.decode
        self.vocab: dict[str, int] = {renamed.get(k, k): v for k, v in library.get_vocab().items()}
        self.size = max(self.vocab.values()) + 1

    def spellings(self) -> dict[int, bytes]:
        if self.is_byte_level:
            # An added token is written as its text, and is put right below.
            byte_of = {character: byte for byte, character in enumerate(byte_spellings())}
            known = {
                token: bytes(map(byte_of.__getitem__, piece))
                for piece, token in self.vocab.items()
                if byte_of.keys() >= set(piece)
            }
        elif self.has_byte_fallback or '"Metaspace"' in json.dumps(self.spec.get("decoder")):
            known = {token: _sentencepiece_bytes(piece) for piece, token in self.vocab.items()}
        else:
            return {}
        for token in self.added:
            text = token["content"] if self.is_byte_level else token["content"].replace("▁", " ")
            known[token["id"]] = b"" if token["special"] else text.encode()
        return known


def holds_saved_vocabulary(folder: Path) -> bool:
    """Whether the folder's vocabulary.json is one that `Tokenizer.save` wrote, and not a namesake."""
    try:
        saved = json.loads((folder / VOCABULARY_FILE).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(saved, dict) and saved.keys() >= {"format_version", "eod", "has_text", "fingerprint"}


def _holds_saved_spec(folder: Path) -> bool:
    try:
        return Tokenizer.load(folder).has_text
    except UserError:
        return False


def _in_the_way(path: Path) -> UserError:
    return UserError(f"{path} is not as hydralm saved it, and would be lost. Move it, or use another folder.")


def _ids(encoding: Any) -> np.ndarray:
    # In 1.x, building the list `ids` takes longer than encoding does, and on one core.
    exporter = getattr(encoding, "ids_dlpack", None)
    return np.array(encoding.ids, np.int64) if exporter is None else np.from_dlpack(exporter)


def _sentencepiece_bytes(piece: str) -> bytes:
    byte = re.fullmatch(r"<0x([0-9A-F]{2})>", piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def _hide_special_pieces(model: dict[str, Any], added: list[dict[str, Any]]) -> dict[str, str]:
    """Give special tokens names that no text spells, and return the old names by the new.

    `encode_special_tokens` only stops the search for added tokens. A model that looks pieces up
    whole, such as T5's, would still find "</s>" in its own vocabulary. A BPE needs merges to get there.
    """
    if "merges" in model:
        return {}
    hidden = {}
    for token in added:
        if token["special"] and token["content"] != model.get("unk_token"):
            name = token["content"]
            token["content"] = hidden[name] = f"\uffff{name}"
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(piece, piece): token for piece, token in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
    return {new: old for old, new in hidden.items()}
