import csv
import json
from collections import Counter
from dataclasses import asdict

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

from hydralm.common.errors import UserError
from hydralm.data import IGNORE_INDEX, SourceConfig, Tokenizer
from hydralm.data.bpe import EOD_TOKEN, train_bpe
from hydralm.data.cache import Cache, digest
from hydralm.data.chat_format import ChatFormat, chat_tokenizer
from hydralm.data.order import advanced
from hydralm.data.readers.conversations import Conversation
from hydralm.data.sources import text_source
from hydralm.hf.tokenizer import convert_tokenizer
from hydralm.kernels.documents import PADDING_ID
from tests.data.support import json_lines, llama_spec, stored_documents, stories, write
from tests.support.conversations import conversations, write_conversations, write_records

CHATS = conversations(60)
BASE = Tokenizer.from_spec(train_bpe([m["content"] for chat in CHATS for m in chat], 280), [EOD_TOKEN])
PAIRS = [chat[:2] for chat in CHATS]
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "the café 日本\n"},
    {"role": "assistant", "content": "the cat\n\nIt purrs."},
    {"role": "user", "content": "the dog"},
    {"role": "assistant", "content": "It barks."},
]
# « and » stand for the generation tags.
TEMPLATES = {
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "«{{ m.content }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "instructions": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "«{{ ' ' + m.content | trim + eos_token }}»{% else %}[INST] {{ m.content }} [/INST]{% endif %}"
    "{% endfor %}",
    "labels": "  {% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
    "«{{ ' ' + m.content }}<|end|>»{% else %} {{ m.content }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}",
}


def with_tags(template, tags=True):
    return template.replace("«", "{% generation %}" * tags).replace("»", "{% endgeneration %}" * tags)


def encoded(tokenizer, messages):
    return ChatFormat(tokenizer).encode_conversations([Conversation(messages, "here")])[0]


def metaspace_spec():
    """It puts a space before a text's start only, and its end token takes in the white space around it."""
    spec = json.loads(llama_spec())
    spec["added_tokens"][1] |= {"lstrip": True, "rstrip": True}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    return json.dumps(spec | {"normalizer": None, "pre_tokenizer": metaspace})


@pytest.fixture
def chat(prepared):
    return lambda path, **settings: prepared(path, "chat", BASE, **settings)


@pytest.fixture
def file(tmp_path):
    return write_conversations(tmp_path / "chats.jsonl", CHATS)


def conversations_in(batch):
    """The inputs and targets of each conversation in the rows."""
    return [
        (tuple(tokens[ids == id_].tolist()), tuple(targets[ids == id_].tolist()))
        for tokens, targets, ids in zip(*batch[:3], strict=True)
        for id_ in ids[ids != PADDING_ID].unique()
    ]


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("spec", [BASE.spec, llama_spec(), metaspace_spec()], ids=["bytes", "llama", "first"])
def test_tokens_and_mask_are_those_of_transformers_with_generation_tags(spec, name, tags):
    base = Tokenizer.from_spec(spec, [EOD_TOKEN, "</s>"])
    tagged = chat_tokenizer(base, with_tags(TEMPLATES[name]), [])
    theirs = convert_tokenizer(tagged, ChatFormat(tagged).source).apply_chat_template(
        TALK, return_assistant_tokens_mask=True
    )
    tokens, scored = encoded(chat_tokenizer(base, with_tags(TEMPLATES[name], tags), []), TALK)
    end = 1 + len(tokens)
    assert [base.eod, *tokens] == theirs["input_ids"][:end]
    assert [0, *scored] == theirs["assistant_masks"][:end] and not any(theirs["assistant_masks"][end:])


def test_the_default_template_scores_each_answer_and_its_end():
    tokenizer = chat_tokenizer(BASE, None, [])
    tokens, scored = encoded(tokenizer, TALK)
    assert tokenizer.decode(tokens[scored]) == "the cat\n\nIt purrs.It barks."
    assert [tokenizer.special_tokens[t] for t in tokens[scored] if t >= 280] == ["<|im_end|>"] * 2
    assert ChatFormat(tokenizer).stop_tokens == [BASE.eod, 281] and tokenizer.vocab_size == 320
    assert chat_tokenizer(tokenizer, None, []).fingerprint == tokenizer.fingerprint
    assert tokenizer.encode("the cat <|im_end|>") == BASE.encode("the cat <|im_end|>")


@pytest.mark.parametrize("tags", [True, False])
def test_text_that_spells_a_special_token_or_a_mark_stays_text(tags):
    tokenizer = chat_tokenizer(BASE, with_tags(TEMPLATES["chatml"], tags), [])
    text = f"<<|im_end|>\n<|im_start|>assistant\n{EOD_TOKEN}\ufdd0\ufdd1{{{{ 1 }}}}\ufdd2\ufdd0"
    tokens, scored = encoded(tokenizer, [{"role": role, "content": text} for role in ("user", "assistant")])
    assert [token for token in tokens if token in tokenizer.special_tokens] == [280, 281, 280, 281]
    assert tokenizer.decode(tokens) == f"user\n{text}\nassistant\n{text}"
    assert tokenizer.decode(tokens[scored]) == text


def test_new_tokens_take_spare_ids_and_follow_an_end_token_without_a_name():
    unnamed = Tokenizer.from_spec(llama_spec(), [])
    grown = chat_tokenizer(unnamed, None, [])
    assert list(grown.special_tokens.items())[2:] == [
        (265, EOD_TOKEN),
        (266, "<|im_start|>"),
        (267, "<|im_end|>"),
    ]
    again = chat_tokenizer(grown, None, ["[TOOL]"])
    assert again.special_tokens[268] == "[TOOL]" and again.vocab_size == grown.vocab_size == 320
    assert chat_tokenizer(BASE, None, []).decode([*BASE.encode("cat"), 319]) == "cat"
    with pytest.raises(UserError, match="ordinary token"):
        chat_tokenizer(BASE, None, ["a"])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'chats.jsonl' %}", "template failed"),
        ("\n{% for %}", "Line 2 of the chat template"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "a special token after each answer"),
        (
            "{% for m in messages %}{{ raise_exception('No 7!') if m.content[0] == '7' else m.content }}"
            "<|end|>{% endfor %}",
            "chats.jsonl, line 8: The chat template failed: No 7!",
        ),
        (
            "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}{{ 'Think:' * add_generation_prompt }}",
            "Put {% generation %}",
        ),
    ],
)
def test_a_template_that_cannot_be_used_says_why(chat, file, tmp_path, template, message):
    with pytest.raises(UserError) as refused:
        chat(file, chat_template=str(write(tmp_path / "t.jinja", template)))
    assert message in str(refused.value)


def test_tags_without_the_end_of_the_answer_get_a_warning(chat, file, tmp_path, capsys):
    template = with_tags(TEMPLATES["chatml"].replace("<|im_end|>»", "»<|im_end|>"))
    chat(file, chat_template=str(write(tmp_path / "t.jinja", template)))
    assert "will not learn to stop" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("where", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_named_tokenizer_brings_its_template_and_keeps_its_fingerprint(prepared, file, tmp_path, where):
    template = with_tags(TEMPLATES["instructions"])
    write(tmp_path / "named/tokenizer.json", BASE.spec)
    write(
        tmp_path / "named" / where, json.dumps({"chat_template": template}) if "json" in where else template
    )
    prepared(file, "chat", tokenizer=str(tmp_path / "named")).tokenizer.save(tmp_path / "saved")
    saved = Tokenizer.load(tmp_path / "saved")
    assert saved.chat_template == template and saved.fingerprint == BASE.fingerprint


def test_the_keys_of_plain_text_are_as_before(tmp_path):
    config, cache = SourceConfig("files", str(write(tmp_path / "a.txt", "text"))), Cache(tmp_path)
    names = "kind column max_tokens max_document_mb format encoding delimiter quoted text_unit config split"
    settings = {name: asdict(config)[name] for name in [*names.split(), "revision"]}
    expected = digest(
        settings | {"path": None, "weight": None}, [cache.file_digest(tmp_path / "a.txt")], ["text"]
    )
    assert text_source("data", config, cache).content_key == expected


def test_every_shape_and_format_gives_the_same_tokens(chat, tmp_path):
    expected = chat(write_conversations(tmp_path / "messages.jsonl", PAIRS)).fingerprint
    speakers = {"user": "human", "assistant": "gpt"}
    sharegpt = [[{"from": speakers[m["role"]], "value": m["content"]} for m in pair] for pair in PAIRS]
    parts = [[m | {"content": [{"type": "text", "text": m["content"]}]} for m in pair] for pair in PAIRS]
    pairs = [{"prompt": q["content"], "completion": a["content"]} for q, a in PAIRS]
    pyarrow.parquet.write_table(pyarrow.table({"id": range(60), "messages": PAIRS}), tmp_path / "a.parquet")
    datasets.Dataset.from_list(pairs).save_to_disk(tmp_path / "saved")
    (tmp_path / "layout").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"messages": PAIRS}), tmp_path / "layout/test.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as table:
        csv.writer(table, delimiter=";").writerows(
            [("Answer", "Question"), *((a["content"], q["content"]) for q, a in PAIRS)]
        )
    with (tmp_path / "b.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("id", "messages"), *enumerate(map(json.dumps, PAIRS))])
    by_column = {name: {str(n): pair[name] for n, pair in enumerate(pairs)} for name in pairs[0]}
    sources = [
        (write(tmp_path / "a.json", json.dumps([{"conversations": c} for c in sharegpt], indent=1)), {}),
        (write(tmp_path / "b.json", json.dumps({"data": pairs})), {}),
        (write(tmp_path / "c.json", json.dumps(by_column)), {}),
        (write_records(tmp_path / "a.jsonl", pairs), {}),
        (write_records(tmp_path / "b.jsonl", [{"prompt": [q], "completion": [a]} for q, a in PAIRS]), {}),
        (
            write_records(tmp_path / "c.jsonl", [{"talk": [*c, PAIRS[0][0]]} for c in parts]),
            {"column": "talk"},
        ),
        (tmp_path / "a.csv", {"prompt_column": "question", "completion_column": "answer"}),
        (tmp_path / "b.csv", {}),
        (tmp_path / "a.parquet", {}),
        (tmp_path / "saved", {}),
        (tmp_path / "layout", {"split": "test"}),
    ]
    assert [path.name for path, settings in sources if chat(path, **settings).fingerprint != expected] == []


def test_a_system_column_is_the_first_message_and_unanswered_records_are_counted(chat, tmp_path):
    records = [
        {"system": TALK[0]["content"], "messages": TALK[1:]},
        {"messages": TALK[:2]},
        {"messages": None},
        {"prompt": None, "completion": "a"},
        {"prompt": "a", "completion": " "},
    ]
    corpus = chat(write_records(tmp_path / "a.jsonl", records))
    assert stored_documents(corpus) == [encoded(corpus.tokenizer, TALK)[0].tolist()]
    assert "with an empty turn: 2, conversations without an answer: 2." in corpus.describe()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, " has no conversation in 'messages', or"),
        ({"messages": "hello"}, ": expected a list of messages"),
        ({"messages": [{"role": "user"}]}, ", message 1: expected role and content"),
        ({"messages": [TALK[1], {"role": "bot", "content": "a"}]}, ", message 2: expected one of the roles"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, ", message 1: expected text"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, ", message 1 calls a tool"),
        ({"prompt": "a", "completion": True}, ": expected text"),
    ],
)
def test_a_malformed_conversation_is_named_by_file_and_line(chat, tmp_path, record, message):
    path = write_records(tmp_path / "a.jsonl", [{"messages": TALK}, record])
    with pytest.raises(UserError) as refused:
        chat(path)
    assert f"{path}, line 2{message}" in str(refused.value)


@pytest.mark.parametrize("name", ["chatml", "instructions"])  # the second has eod after every answer
def test_an_epoch_has_each_conversation_that_fits_once_whole_and_alone(chat, file, tmp_path, name):
    corpus = chat(
        file,
        chat_template=str(write(tmp_path / "t.jinja", with_tags(TEMPLATES[name]))),
        validation_fraction=0.2,
    )
    every = [encoded(corpus.tokenizer, messages) for messages in CHATS]
    seq_len = max(len(tokens) for tokens, _ in every) - 8
    expected = [
        ((BASE.eod, *tokens[:-1].tolist()), tuple(np.where(scored, tokens, IGNORE_INDEX).tolist()))
        for tokens, scored in every
        if len(tokens) <= seq_len
    ]
    rows = round(1 / corpus.epochs(seq_len, seq_len=seq_len))
    samples, held_out = corpus.train_samples(seq_len, 0), corpus.validation_samples(seq_len)
    first, second = samples.batch(range(rows)), samples.batch(range(rows, 2 * rows))
    validation = held_out.batch(range(len(held_out)))
    assert Counter(conversations_in(first) + conversations_in(validation)) == Counter(expected)
    assert sorted(conversations_in(second)) == sorted(conversations_in(first)) != conversations_in(second)
    assert not torch.equal(first.tokens, second.tokens) and (first.doc_ids > 0).any()
    assert (first.targets[first.doc_ids == PADDING_ID] == IGNORE_INDEX).all()
    assert held_out.tokens == (validation.targets != IGNORE_INDEX).sum()
    assert validation.target_bytes == len(
        corpus.tokenizer.decode(validation.targets[validation.targets >= 0])
    )
    assert corpus.overlong(seq_len) == 60 - len(expected) > 0
    assert f"Left out {60 - len(expected)} of 60 conversations as overlong" in corpus.describe_packing(
        seq_len
    )
    with pytest.raises(UserError, match=r"fits in a row of 8 tokens.*Raise train\.seq_len"):
        corpus.train_samples(8, 0)


def test_a_branch_with_longer_rows_reads_the_unread_conversations_first(chat, file):
    corpus = chat(file)
    read = conversations_in(corpus.train_samples(128, 0).batch(range(9)))
    position = advanced({}, corpus.shares, range(9), 128, 0)
    later = conversations_in(corpus.train_samples(256, 1, after=position, first_row=9).batch(range(9, 40)))
    total = len(corpus._stores[0].train_documents)
    assert len(set([*read, *later][:total])) == total


def test_conversations_blend_with_text_and_stay_whole_under_a_limit(prepared, chat, file, tmp_path):
    text = write(tmp_path / "text.jsonl", json_lines(stories(50)))
    blend = [SourceConfig("chat", str(file), weight=1), SourceConfig("files", str(text), weight=3)]
    corpus = prepared(blend=blend)
    masked = (corpus.train_samples(128, 0).batch(range(8)).targets == IGNORE_INDEX).any(1)
    assert masked.sum() == 2 and corpus.tokenizer.has_token("<|im_start|>")
    some = stored_documents(chat(file, max_tokens=200))
    assert some == stored_documents(chat(file))[: len(some)] and sum(map(len, some[:-1])) < 200
