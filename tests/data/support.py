import json
import random
from collections import Counter

from hydralm.data import SourceConfig
from hydralm.data.readers import read_file
from hydralm.data.readers.reading import Reading

VOCAB_SIZE = 300
WORDS = ["the", "hydra", "grows", "two", "heads", "for", "each", "one", "cut", "café", "naïve", "日本", "007"]


def stories(count, seed=0, longest=40, words=WORDS):
    """Distinct documents of uneven lengths."""
    rng = random.Random(seed)
    return [f"{n} " + " ".join(rng.choices(words, k=rng.randint(1, longest))) for n in range(count)]


def llama_spec(*normalizers):
    """Like Llama 2's: a space before the text, and a token for each byte that no piece covers."""
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁the", "▁t", "▁th", "▁the"]
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    spaces = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    model = {"type": "BPE", "unk_token": "<unk>", "byte_fallback": True, "merges": ["▁ t", "▁t h", "▁th e"]}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": pieces[n], **flags} for n in range(2)],
        "normalizer": {"type": "Sequence", "normalizers": [*normalizers, *spaces]},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model | {"vocab": {piece: n for n, piece in enumerate(pieces)}},
    }
    return json.dumps(spec)


def json_lines(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(path, alone=False, **settings):
    """A file's documents, and the counts of what was skipped."""
    reading = Reading("data", SourceConfig(**settings), Counter(), lambda _: None)
    return list(read_file(path, reading, alone)), dict(reading.skipped)


def stored_documents(corpus, source=0):
    store = corpus._stores[source]
    return [store.document(index).tolist() for index in range(len(store.lengths))]


def stored_texts(corpus, source=0):
    return [corpus.tokenizer.decode(tokens) for tokens in stored_documents(corpus, source)]
