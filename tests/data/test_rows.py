import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.data.config import DataConfig
from jaxrl.data.rows import MAX_LINE_LENGTH, read_rows
from jaxrl.errors import DataError

CLEAN = '{"prompt": "caf\u00e9", "answer": "007"}\n{"prompt": [{"role": "user", "content": "hi"}], "answer": "b"}\n'
ROWS = [("caf\u00e9", {"answer": "007"}), ([{"role": "user", "content": "hi"}], {"answer": "b"})]


def read(folder, content, **settings):
    file = folder / "rows.jsonl"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.prompt, row.columns) for row in read_rows(str(file), "data.train", DataConfig(**settings))]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "  \n \t\n"),
        CLEAN.replace("prompt", "Prompt").replace("answer", " ANSWER").replace("role", "Role").replace("user", "User"),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, content):
    assert read(tmp_path, content) == ROWS


@given(st.lists(st.tuples(st.text().filter(str.strip), st.text() | st.integers()), min_size=1), st.booleans())
def test_any_text_survives(tmp_path_factory, pairs, ascii_only):
    lines = [json.dumps({"prompt": prompt, "answer": answer}, ensure_ascii=ascii_only) for prompt, answer in pairs]
    rows = read(tmp_path_factory.mktemp("rows"), "\n".join(lines))
    assert rows == [(prompt, {"answer": answer}) for prompt, answer in pairs]


def test_columns_can_be_named_and_a_gap_reads_as_none(tmp_path):
    rows = read(tmp_path, '{"question": "a", "x": 1}\n{"question": "b", "y": 2}', prompt_column="question")
    assert rows == [("a", {"x": 1, "y": None}), ("b", {"x": None, "y": 2})]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "is not valid JSON"),
        (b"My prompts", "is not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "is not valid JSON"),
        (b'[{"prompt": "a"}]', "one JSON object"),
        (b'{"question": "a"}', "no column 'prompt', only .'question'.*data.prompt_column"),
        (b'{"Prompt": "a", "PROMPT": "b"}', "either could be"),
        (b'{"prompt": 7}', "column 'prompt' is 7; it should be text or a list of chat messages"),
        (b'{"prompt": " "}', "should be text"),
        (b'{"prompt": []}', "should be text"),
        (b'{"prompt": ["hi"]}', "message 1 is 'hi'"),
        (b'{"prompt": [{"role": "user"}]}', "'role' and 'content'"),
        pytest.param(b'{"prompt": ' + b"[" * 100_000, "recursion limit", id="deep"),
        pytest.param(b"x" * (MAX_LINE_LENGTH + 1), "longer than the limit", id="long"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, message):
    with pytest.raises(DataError, match=rf"data.train: .*rows.jsonl, line 4.*{message}"):
        read(tmp_path, CLEAN.encode() + b"\n" + line)


def test_a_file_without_rows_is_refused(tmp_path):
    with pytest.raises(DataError, match="has no rows"):
        read(tmp_path, "\n\n")
