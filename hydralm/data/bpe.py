"""Training a byte-level BPE.

`tokenizers` 1.0 has no trainers. Learning the merges here also gives the same vocabulary under
every version of that library, which still does all the encoding.
"""

import heapq
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

EOD_TOKEN = "<|endoftext|>"
SMALLEST_VOCAB_SIZE = 257  # every byte, and the end-of-document token

# The words of the ByteLevel pre-tokenizer, in the character classes that `re` has.
_WORD = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")
# Both bound the time and memory that text without spaces takes.
_LONGEST_WORD = 128
_WORD_BYTES_PER_TOKEN = 128

Pair = tuple[int, int]


def train_bpe(texts: Iterable[str], vocab_size: int) -> str:
    """The tokenizer.json of a BPE with `vocab_size` tokens, or fewer if the text has too few words."""
    pieces = byte_spellings()
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = []
    for left, right in _merges(_frequent_words(texts, vocab_size * _WORD_BYTES_PER_TOKEN)):
        if len(vocab) >= vocab_size - 1:
            break
        merges.append(f"{pieces[left]} {pieces[right]}")
        pieces.append(pieces[left] + pieces[right])
        vocab.setdefault(pieces[-1], len(vocab))
    vocab[EOD_TOKEN] = len(vocab)

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": vocab[EOD_TOKEN], "content": EOD_TOKEN, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    return json.dumps(spec, ensure_ascii=False)


def byte_spellings() -> list[str]:
    """ByteLevel spells a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    stand_ins = map(chr, range(0x100, 0x200))
    return [c if c.isprintable() and c != " " else next(stand_ins) for c in map(chr, range(256))]


def _frequent_words(texts: Iterable[str], byte_budget: int) -> dict[bytes, int]:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(_WORD.findall(text))
    words: dict[bytes, int] = defaultdict(int)
    for word, count in counts.most_common():
        spelled = word.encode()[:_LONGEST_WORD]
        words[spelled] += count
        byte_budget -= len(spelled)
        if byte_budget <= 0:
            break
    return words


def _merges(word_counts: dict[bytes, int]) -> Iterator[Pair]:
    """Merge the most frequent pair, while there is one. The n-th merge makes symbol 256 + n."""
    words = [list(word) for word in word_counts]
    weights = list(word_counts.values())
    counts: dict[Pair, int] = defaultdict(int)
    words_with: dict[Pair, list[int]] = defaultdict(list)
    for index, word in enumerate(words):
        for pair in pairwise(word):
            counts[pair] += weights[index]
            words_with[pair].append(index)

    # Once queued, a pair only gets rarer, so its entry can be corrected when it reaches the top.
    queue = [(-count, pair) for pair, count in counts.items()]
    heapq.heapify(queue)
    symbol = 256
    while queue and queue[0][0] < 0:
        queued, best = heapq.heappop(queue)
        if -queued != counts[best]:
            heapq.heappush(queue, (-counts[best], best))
            continue
        yield best
        created = set()
        for index in words_with.pop(best):
            for lost, gained in _merge_in_place(words[index], best, symbol):
                counts[lost] -= weights[index]
                counts[gained] += weights[index]
                words_with[gained].append(index)
                created.add(gained)
        for pair in created:
            heapq.heappush(queue, (-counts[pair], pair))
        symbol += 1


def _merge_in_place(word: list[int], pair: Pair, symbol: int) -> list[tuple[Pair, Pair]]:
    """Returns each neighbouring pair that the merge changed, as it was and as it is."""
    left, right = pair
    changes = []
    at = 0
    while at < len(word) - 1:
        if word[at] == left and word[at + 1] == right:
            word[at : at + 2] = [symbol]
            if at > 0:
                changes.append(((word[at - 1], left), (word[at - 1], symbol)))
            if at + 1 < len(word):
                changes.append(((right, word[at + 1]), (symbol, word[at + 1])))
        at += 1
    return changes
