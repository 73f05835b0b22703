"""Encoding batches of documents on all cores, while the caller reads the next ones."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple, cast

import numpy as np

from hydralm.common.errors import UserError
from hydralm.data.chat_format import ChatFormat
from hydralm.data.readers.conversations import Conversation
from hydralm.data.split import KEY_TYPE, text_key
from hydralm.data.tokenizer import Tokenizer


class Encoded(NamedTuple):
    tokens: np.ndarray  # end to end, with eod after each document
    lengths: np.ndarray
    keys: np.ndarray
    scored: np.ndarray | None = None  # of conversations, which need not end with eod

    def cut(self, limit: int, eod: int) -> "Encoded":
        """The first `limit` tokens, of which the last ends a document. A conversation is kept whole."""
        ends = np.cumsum(self.lengths)
        count = int(ends.searchsorted(limit)) + 1
        if self.scored is not None:
            end = ends[count - 1]
            return Encoded(self.tokens[:end], self.lengths[:count], self.keys[:count], self.scored[:end])
        lengths = np.diff(np.minimum(ends[:count], limit), prepend=0)
        return Encoded(np.append(self.tokens[: limit - 1], eod), lengths, self.keys[:count])


Encode = Callable[[list[str]], Encoded]
Batches = Generator[Encoded, None, None]


def encode_texts(tokenizer: Tokenizer, texts: list[str]) -> Encoded:
    documents = tokenizer.encode_batch(texts)
    lengths = np.array([len(document) for document in documents])
    tokens = np.insert(np.concatenate(documents), np.cumsum(lengths), tokenizer.eod)
    return Encoded(tokens, lengths + 1, _keys(texts))


def encode_conversations(chat: ChatFormat, texts: list[str]) -> Encoded:
    documents, scored = zip(*chat.encode_conversations(cast(list[Conversation], texts)), strict=True)
    lengths = np.array([len(document) for document in documents])
    return Encoded(np.concatenate(documents), lengths, _keys(texts), np.concatenate(scored))


def _keys(texts: list[str]) -> np.ndarray:
    return np.array([text_key(text) for text in texts], KEY_TYPE)


def in_threads(batches: Iterable[list[str]], encode: Encode) -> Batches:
    """The tokenizer's own threads share each batch."""
    return _in_order(ThreadPoolExecutor(max_workers=1), encode, batches, ahead=1)


def in_processes(batches: Iterable[list[str]], tokenizer: Tokenizer, count: int) -> Batches:
    """Each batch goes to one process. The threads of `tokenizers` 0.x gain little from many cores."""
    # Unlike multiprocessing's, these workers do not run the user's script again.
    import loky

    arguments = os.getpid(), tokenizer.spec, tokenizer.vocab_size, tokenizer.eod
    alone = {"RAYON_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    pool = loky.ProcessPoolExecutor(count, initializer=_start_worker, initargs=arguments, env=alone)
    try:
        yield from _in_order(pool, _encode_in_worker, batches, ahead=2 * count)
    except loky.BrokenProcessPool as error:
        raise UserError("A tokenising process died, perhaps for lack of memory. Run again.") from error


def _in_order(pool: Executor, encode: Encode, batches: Iterable[list[str]], ahead: int) -> Batches:
    with pool:
        pending: deque[Future[Encoded]] = deque()
        for texts in batches:
            pending.append(pool.submit(encode, texts))
            if len(pending) > ahead:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


_workers_tokenizer: Tokenizer


def _start_worker(parent: int, spec: str, vocab_size: int, eod: int) -> None:
    global _workers_tokenizer
    _workers_tokenizer = Tokenizer(spec, vocab_size, eod)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C

    def die_with_the_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=die_with_the_parent, daemon=True).start()


def _encode_in_worker(texts: list[str]) -> Encoded:
    return encode_texts(_workers_tokenizer, texts)
