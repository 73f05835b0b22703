import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hydralm.common.errors import UserError
from hydralm.data.readers import json_records
from tests.data.support import json_lines, read, stories, write

TEXTS = ["Café “déjà” vu, naïve; €5", "NA", "007", 'She said "hi"\n\nand\tleft', "null", "2024-01-02", "1.50"]


def table(texts=TEXTS, delimiter=",", column="text"):
    out = io.StringIO()
    rows = [["id", column, "year"], *([n, text, 2000 + n] for n, text in enumerate(texts))]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return out.getvalue()


def parquet(**columns):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out, row_group_size=3)
    return out.getvalue()


def zipped(**members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def tarred():
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return out.getvalue()


CLEAN = {
    "a.jsonl": (json_lines(TEXTS), TEXTS),
    "a.json": (json.dumps([{"text": text} for text in TEXTS], indent=2, ensure_ascii=False), TEXTS),
    "a.csv": (table(), TEXTS),
    "a.tsv": (table(delimiter="\t"), TEXTS),
    "a.txt": ("\n".join(TEXTS) + "\n", ["\n".join(TEXTS)]),
}
SAVED_AS = {
    "utf-8": str.encode,
    **{
        encoding: lambda text, encoding=encoding: text.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_the_way_a_file_is_saved_does_not_matter(tmp_path, name, saved_as):
    content, expected = CLEAN[name]
    assert read(write(tmp_path / name, SAVED_AS[saved_as](content))) == (expected, {})


@pytest.mark.parametrize("name", [*CLEAN, "a.parquet"])
@pytest.mark.parametrize("suffix", [*COMPRESSORS, "zip"])
def test_compressed_files(tmp_path, name, suffix):
    content, expected = CLEAN.get(name) or (parquet(text=TEXTS), TEXTS)
    data = content if isinstance(content, bytes) else content.encode()
    packed = zipped(**{name: data}) if suffix == "zip" else COMPRESSORS[suffix](data)
    assert read(write(tmp_path / f"{name}.{suffix}".upper(), packed))[0] == expected


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_download_cut_short_is_refused(tmp_path, suffix):
    packed = COMPRESSORS[suffix](json_lines(stories(500)).encode())
    with pytest.raises(UserError, match=rf"a\.jsonl\.{suffix}, which may be damaged or cut short"):
        read(write(tmp_path / f"a.jsonl.{suffix}", packed[: len(packed) // 2]))


@pytest.mark.parametrize("name", CLEAN)
def test_a_code_page_must_be_named_and_leaves_unicode_files_alone(tmp_path, name):
    content, expected = CLEAN[name]
    windows = write(tmp_path / "windows" / name, content.encode("cp1252"))
    with pytest.raises(UserError, match=r"not valid UTF-8 \(byte 0xE9\).*data.encoding=cp1252"):
        read(windows)
    assert read(windows, encoding="cp1252")[0] == expected
    assert read(write(tmp_path / name, content), encoding="cp1252")[0] == expected


@pytest.mark.parametrize("line", [1, 2, 683, 5000])
def test_an_undecodable_byte_is_named_by_its_line(tmp_path, line):
    with pytest.raises(UserError, match=rf"a\.txt, line {line} is"):
        read(write(tmp_path / "a.txt", b"plain text\r\n" * (line - 1) + b"caf\xe9\r\nmore\r\n"))


@pytest.mark.parametrize(
    ("name", "content", "skipped"),
    [
        ("a.csv", table(delimiter=";"), {}),
        ("a.csv", table(delimiter="\t"), {}),
        ("a.csv", table(delimiter="|"), {}),
        ("a.csv", table(column=" Text "), {}),
        ("a.csv", "sep=;\n" + table(delimiter=";"), {"lines above a header": 1}),
        ("a.csv", "Stories, 2024\n,,\n\n" + table(), {"lines above a header": 1}),
        ("a.csv", "Text,,\n" + table(), {"lines above a header": 1}),
        ("a.csv", table(TEXTS[:2]) + table(TEXTS[2:]), {"repeated headers": 1}),
        ("a.csv", table() + "7 rows,exported today\n", {"incomplete rows": 1}),
        ("a.csv", table() + "Total,7,14021\n", {"total rows": 1}),
        ("a.csv", f"```\n{table()}```", {"lines above a header": 1, "lines outside a code fence": 1}),
        ("a.csv", table(["", *TEXTS]), {"empty records": 1}),
        ("a.jsonl", json_lines(TEXTS).replace('"text"', '"Text"'), {}),
        ("a.jsonl", json_lines(TEXTS).replace('"1.50"', "1.50"), {}),
        ("a.jsonl", json_lines(TEXTS).replace("\\n", "\\r\\n"), {}),
        ("a.jsonl", json_lines(TEXTS[:2]) + "\ufeff" + json_lines(TEXTS[2:]), {}),
        ("a.jsonl", json_lines([None, float("nan"), " ", *TEXTS]), {"null records": 2, "empty records": 1}),
        ("a.jsonl", '{"id": 1}\n' + json_lines(TEXTS), {"records without 'text'": 1}),
        ("a.jsonl", '{"text": "\\ud83d"}\n' + json_lines(TEXTS), {"records with half a surrogate pair": 1}),
        ("a.json", json_lines(TEXTS), {}),
        ("a.json", json.dumps(TEXTS), {}),
        ("a.json", json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}), {}),
        ("a.json", json.dumps({"text": TEXTS}), {}),
        ("a.json", json.dumps({"text": dict(enumerate(TEXTS))}), {}),
        ("a.parquet", parquet(Text=[None, *TEXTS], n=range(8)), {"null records": 1}),
        ("a.parquet", parquet(text=[text.encode() for text in TEXTS]), {}),
        ("part-0", parquet(text=TEXTS), {}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_untidy_files_give_the_clean_documents(tmp_path, name, content, skipped):
    assert read(write(tmp_path / name, content)) == (TEXTS, skipped)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('text\nWell, yes\n"No, ""never"""\n', {}, ["Well, yes", 'No, "never"']),
        ('id, text\n1, one\n2, "two, three"\n', {}, ["one", "two, three"]),
        ("id,text\n1,  indented\n", {}, ["  indented"]),
        ("text,note\nno note\nlast,x\n", {}, ["no note", "last"]),
        ("text,n\nTotal,1\nb,2\nTotal,3\n", {}, ["Total", "b"]),
        ('text;n;m\na;1;x\nGrand total:;"1.234,5 €";\n', {}, ["a"]),
        ("text,label\na,x\nTotal,y\n", {}, ["a", "Total"]),
        ("text\na\nTotal\n", {}, ["a", "Total"]),
        ("Here it is:\n```csv\ntext\na\nb\n```\nAnything else?\n", {}, ["a", "b"]),
        ('```\ntext\n"a\n```\nb"\n```\n', {}, ["a\n```\nb"]),
        ("text\na\n```\n", {}, ["a", "```"]),
        ("Text,text\nupper,lower\n", {}, ["lower"]),
        (
            'id:body\n1:"Hi" he said\n',
            {"delimiter": ":", "column": "body", "quoted": False},
            ['"Hi" he said'],
        ),
    ],
)
def test_typed_tables(tmp_path, content, options, expected):
    assert read(write(tmp_path / "a.csv", content), **options)[0] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', r"a\.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", '[\n{"text": "a"}\n]', r"line 1 .*data\.format=json"),
        ("a.jsonl", "[" * 100_000, "line 1 is not valid JSON"),
        ("a.jsonl", '{"id": 1, "body": "a"}\n', r"no column 'text'\. It has: 'id', 'body'"),
        ("a.jsonl", '{"id": 1}\n' * 1000 + "never reached", r"It has: 'id'"),
        (
            "a.jsonl",
            '{"text": "a"}\n{"text": [{"role": "user"}]}',
            "line 2: expected text, and found the list",
        ),
        ("a.json", '[\n{"text": "a"},\n{"text":\n oops}]', r"a\.json, line 4 is not valid JSON"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', r"line 2 is not valid JSON: expected , or \]"),
        ("a.json", '[{"text": "a"},', "line 1 is not valid JSON"),
        ("a.csv", "Stories\nid;body\n1;a\n", r"no column 'text'\. It has: 'id', 'body'"),
        ("a.csv", "id,type,body\n1,text,a\n2,text,b\n", r"It has: 'id', 'type', 'body'"),
        ("a.csv", "text,text\na,b\n", "all match data.column"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,well, yes\n', "line 4 has 3 cells, and the header has 2"),
        ("a.csv", 'id,text\n1,a\n2,"never closed\n3,c\n', "line 3 has a quote that is not closed"),
        ("a.tsv", 'id\ttext\n1\t"Hi" he said\n', r"line 2 .*data\.quoted=false"),
        ("a.parquet", parquet(body=["a"], n=[1]), "It has: 'body', 'n'"),
        ("a.parquet", parquet(text=[1]), "row 1: expected text, and found the int"),
        ("a.parquet", parquet(text=["a"])[:-9], "not a readable Parquet file"),
        ("a.txt", "plain text\n" * 20 + "\0\0\0\0", "line 21 has NUL bytes"),
        ("a.jsonl.old", '{"text": "a"}', r"looks like JSON.*data\.format"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.tar.gz", tarred(), "tar archive"),
        ("a.zip", zipped(a="1", b="2"), "several files"),
        ("a.xlsx", zipped(**{"[Content_Types].xml": ""}), "Save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_refusal_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / name, content))


@pytest.mark.parametrize("name", ["train.bin", "train.dat", "train.txt"])
@pytest.mark.parametrize("vocab_size", [65, 50_257])
@pytest.mark.parametrize("encoding", [None, "latin-1", "utf-16-le"])
def test_token_ids_are_never_text(tmp_path, name, vocab_size, encoding):
    # As in real text, low ids are the most frequent. None is 0, which alone would give the file away.
    ids = (vocab_size ** np.random.default_rng(0).random(3000)).astype("<u2")
    with pytest.raises(UserError, match=r"is a binary file.*data=indexed"):
        read(write(tmp_path / name, ids.tobytes()), encoding=encoding)


def test_a_terminals_output_is_text(tmp_path):
    text = "\x1b[1mb\bbold\x1b[0m\f\tend\n" * 50 + "\x07"
    assert read(write(tmp_path / "a.txt", text))[0] == [text]


@pytest.mark.parametrize("limit", [0.03, 0.07, 10])
@pytest.mark.parametrize("gap", [" ", ""])
def test_a_text_on_one_line_is_divided_between_words(tmp_path, limit, gap):
    text = "Title\n" + gap.join(["日本語", "word"] * 6000)
    passages, _ = read(write(tmp_path / "text8", text + "\n"), alone=True, max_document_mb=limit)
    assert len(passages) > 10
    assert gap.join(passages) == text


LONG_DOCUMENT_IN = {
    "a.txt": lambda text: text,
    "a.jsonl": lambda text: json_lines([text]),
    "a.json": lambda text: json.dumps([{"text": text}]),
    "a.csv": lambda text: table([text]),
}


@pytest.mark.parametrize("name", LONG_DOCUMENT_IN)
def test_the_size_limit(tmp_path, name):
    text = "word\n" * 249_999 + "words"
    path = write(tmp_path / name, LONG_DOCUMENT_IN[name](text))
    assert read(path, max_document_mb=1.25)[0] == [text]
    with pytest.raises(UserError, match=r"line \d: a document is over the limit of 1.2 MB.*max_document_mb"):
        read(path, max_document_mb=1.2)


@pytest.mark.parametrize("name", LONG_DOCUMENT_IN)
def test_a_huge_document_is_refused_before_its_end_is_read(tmp_path, name):
    content = LONG_DOCUMENT_IN[name]("x" * 3_000_000).encode()
    with pytest.raises(UserError, match="over the limit"):
        read(write(tmp_path / name, content[:-100] + b"\xff"), max_document_mb=0.01)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("file", ["a\n b\n\n\nc"]), ("paragraph", ["a\n b", "c"]), ("line", ["a", " b", "c"])],
)
def test_text_units(tmp_path, unit, expected):
    assert read(write(tmp_path / "a.txt", "\na\n b\n\n\nc\n"), text_unit=unit) == (expected, {})


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_a_text_file_on_its_own_is_divided_into_passages(tmp_path, gap):
    text = gap.join(stories(2000))
    passages, _ = read(write(tmp_path / "book.txt", text), alone=True, max_document_mb=0.1)
    assert 20 < len(passages) < 100
    assert gap.join(passages) == text


@settings(max_examples=60)
@given(
    texts=st.lists(st.text(st.characters(exclude_categories=["Cs"]), max_size=30) | st.floats(-1e30, 1e30)),
    indent=st.sampled_from([None, 1]),
    block=st.integers(1, 40),
)
def test_json_is_read_alike_wherever_its_blocks_end(tmp_path_factory, texts, indent, block):
    folder = tmp_path_factory.mktemp("json")
    expected = read(write(folder / "a.jsonl", "\n".join(map(json.dumps, texts))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_BLOCK", block)
        assert read(write(folder / "a.json", json.dumps(texts, indent=indent))) == expected
