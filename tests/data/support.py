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
