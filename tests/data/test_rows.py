import pytest

from jaxrl.data.config import DataConfig
from jaxrl.data.readers.files import MAX_LINE_LENGTH
from jaxrl.data.readers.sources import read_rows
from jaxrl.data.rows import CHECKED_ROWS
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
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n{", "\n\ufeff{"),
        "\n" + CLEAN.replace("\n", "  \n \t\n"),
        CLEAN.replace("prompt", "Prompt").replace("answer", " ANSWER").replace("role", "Role").replace("user", "User"),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, content):
    assert read(tmp_path, content) == ROWS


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
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        (b'{"prompt": [{"role": "user", "content": [{"text": "a"}]}]}', "has the part"),
        (b"""{"prompt": "[{'role': 'user', 'content': 'a'}]"}""", "chat messages written out as text"),
        (b'{"prompt": 7}', "column 'prompt' is 7; it should be text or a list of chat messages"),
        (b'{"prompt": " "}', "should be text"),
        (b'{"prompt": []}', "should be text"),
        (b'{"prompt": ["hi"]}', "message 1 is 'hi'"),
        (b'{"prompt": [{"role": "user"}]}', "'role' and 'content'"),
        pytest.param(b'{"prompt": ' + b"[" * 100_000, "recursion limit", id="deep"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, message):
    with pytest.raises(DataError, match=rf"data.train: .*rows.jsonl, line 4.*{message}"):
        read(tmp_path, CLEAN.encode() + b"\n" + line)


@pytest.mark.parametrize("line", ['{"prompt": ""}', '{"prompt": 7}', '{"promt": "a"}'])
def test_one_odd_row_of_a_large_file_is_found_at_the_start(tmp_path, line):
    with pytest.raises(DataError, match=r"line 2\b"):
        read(tmp_path, '{"prompt": "a"}\n' + line + '\n{"prompt": "a"}' * CHECKED_ROWS)


def test_a_line_may_hold_large_tests_but_not_be_endless(tmp_path):
    assert read(tmp_path, f'{{"prompt": "a", "tests": "{"x" * 20_000_000}"}}')
    with pytest.raises(DataError, match="line 1 is longer than the limit"):
        read(tmp_path, b"x" * (MAX_LINE_LENGTH + 1))


def test_a_number_prints_as_it_was_written(tmp_path):
    ((_, columns),) = read(tmp_path, '{"prompt": "a", "answer": 1.50}')
    assert (columns["answer"], str(columns["answer"])) == (1.5, "1.50")


def test_a_file_without_rows_is_refused(tmp_path):
    with pytest.raises(DataError, match="has no rows"):
        read(tmp_path, "\n\n")
