import torch
from hypothesis import given
from hypothesis import strategies as st

from hydralm.kernels.documents import document_starts
from hydralm.model.embedding import Embedding, EmbeddingConfig
from hydralm.model.ngrams import MATCH_LENGTHS, MatchEmbedding, match_followers
from hydralm.model.streams import StreamsConfig

# Short phrases, repeated, give matches of every length.
PHRASES = st.lists(
    st.tuples(st.lists(st.integers(0, 3), min_size=1, max_size=5), st.integers(1, 9)), min_size=1, max_size=4
)


def row_of(phrases, boundaries):
    tokens = torch.tensor([[token for phrase, times in phrases for token in phrase * times]])
    return tokens, torch.tensor([[i in boundaries for i in range(tokens.shape[1])]]).cumsum(1).int()


@given(PHRASES, st.sets(st.integers(1, 60), max_size=2), st.integers(1, 60))
def test_a_follower_comes_after_the_latest_match_in_the_document_and_the_window(phrases, boundaries, window):
    tokens, doc_ids = row_of(phrases, boundaries)
    starts, text = document_starts(doc_ids, tokens).long(), (tokens[0] + 1).tolist()

    def follower(position, length):
        suffix = text[position + 1 - length : position + 1]
        firsts = range(position - length, max(starts[0, position], position - window) - 1, -1)
        return next((text[first + length] for first in firsts if text[first : first + length] == suffix), 0)

    expected = [[follower(position, length) for length in MATCH_LENGTHS] for position in range(len(text))]
    assert match_followers(tokens + 1, starts, window)[0].tolist() == expected


def test_a_token_without_a_match_gets_no_vector_and_trains_no_row():
    torch.manual_seed(0)
    embedding = MatchEmbedding(vocab_size=5, width=8, window=16)
    for parameter in embedding.parameters():
        parameter.detach().normal_()
    tokens = torch.tensor([[4, 2, 0, 1, 4, 3]])  # only the second 4 has a match, which a 2 followed
    vectors = embedding(tokens + 1, torch.zeros_like(tokens), torch.float32)
    vectors.sum().backward()
    assert vectors[0].any(-1).nonzero().tolist() == [[4]]
    assert embedding.weight.grad.any(-1).nonzero().tolist() == [[2]]


@given(PHRASES, st.sets(st.integers(1, 60), max_size=2), st.integers(1, 60), st.integers(1, 9))
@torch.no_grad()
def test_decoding_gives_the_whole_rows_embedding(phrases, boundaries, window, step):
    torch.manual_seed(0)
    config = EmbeddingConfig(ngram_orders=[2, 4], ngram_rows=31, ngram_width=4, match_window=window)
    embedding = Embedding(4, 8, config, StreamsConfig(kind="none"), torch.float32, 1.0)
    for parameter in embedding.parameters():
        parameter.normal_()
    (tokens, doc_ids), state = row_of(phrases, boundaries), embedding.new_state(1)
    calls = zip(tokens.split(step, 1), doc_ids.split(step, 1), strict=True)
    parts = [embedding(*call, state).streams for call in calls]
    torch.testing.assert_close(torch.cat(parts, 1), embedding(tokens, doc_ids).streams)
