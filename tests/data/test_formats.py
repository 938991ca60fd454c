"""Each format is written by another library than the one that reads it."""

import bz2
import gzip
import json
import lzma
import tracemalloc
import zipfile

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.data.config import DataConfig, Source
from jaxrl.data.readers.sources import read_rows
from jaxrl.errors import ConfigError, DataError, JaxrlError
from tests import tiny

RECORDS = [
    {"prompt": 'Caf\u00e9, or "tea"?\nSay.', "answer": "007"},
    {"prompt": "b; c", "answer": "1.50"},
    {"prompt": "d", "answer": "NA"},
]
CSV = 'prompt,answer\n"Caf\u00e9, or ""tea""?\nSay.",007\nb; c,1.50\nd,NA\n'
SEMICOLONS = 'prompt;answer\n"Caf\u00e9, or ""tea""?\nSay.";007\n"b; c";1.50\nd;NA\n'
WRITERS = {
    "rows.jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True, force_ascii=False),
    "lines.json": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "list.json": lambda frame, file: frame.to_json(file, orient="records", indent=2),
    "rows.csv": lambda frame, file: frame.to_csv(file, index=False),
    "rows.tsv": lambda frame, file: frame.to_csv(file, index=False, sep="\t", encoding="utf-16"),
    "rows.parquet": lambda frame, file: frame.to_parquet(file, row_group_size=2),
}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def rows(path, **options):
    return read_rows(Source(path=str(path), **options), "data.train", DataConfig())


def read(path, **options):
    return [{"prompt": row.prompt, **row.columns} for row in rows(path, **options)]


def saved(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


# A table's line endings are all read as \n, and a mark that opens a line is taken for a joined file's.
_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff") | st.sampled_from('",;\t\n 0'))


@pytest.mark.parametrize("name", WRITERS)
@given(st.lists(st.fixed_dictionaries({"prompt": _TEXT.filter(str.strip), "answer": _TEXT.filter(bool)}), min_size=1))
def test_any_text_survives(tmp_path_factory, name, records):
    WRITERS[name](pd.DataFrame(records), file := tmp_path_factory.getbasetemp() / name)
    assert read(file) == records


@pytest.mark.parametrize("name", [*WRITERS, "rows.csv.gz"])
@settings(max_examples=40)
@given(st.data())
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path_factory, name, data):
    WRITERS[name.removesuffix(".gz")](pd.DataFrame(RECORDS), file := tmp_path_factory.getbasetemp() / name)
    content = file.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    saved(file, content[:start] + data.draw(st.binary(max_size=4)) + content[start + data.draw(st.integers(0, 4)) :])
    try:
        read(file)
    except JaxrlError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CSV,
        CSV.encode("utf-16"),
        CSV.replace("\n", "\r\n"),
        CSV.replace("\nd,", "\n\n,\nd,") + ",\n\n",
        CSV.replace("prompt,answer", " Prompt ,ANSWER"),
        "Questions, March\n\n" + CSV,
        CSV + "prompt,answer\n",
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace("answer", "answer;;").replace("NA", "NA;;"),
    ],
)
def test_tables_as_people_save_them_give_the_same_rows(tmp_path, content):
    assert read(saved(tmp_path / "rows.csv", content)) == RECORDS


def test_a_header_in_words_names_the_same_columns(tmp_path):
    (row,) = rows(saved(tmp_path / "rows.csv", "Prompt,Ground Truth,Data Source\na,b, sums "))
    assert (row.columns["answer"], row.source) == ("b", "sums")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "1,000 + 1,1001\n", ", line 6 has 3 cell.*double quotes"),
        ("a.csv", CSV + '"open,1\nmore,2\n', ", line 6 cannot be split"),
        ("a.csv", CSV + ",4\n", ", line 6, column 'prompt' is None"),
        ("a.csv", CSV.encode("cp1252"), ", line 2 is not UTF-8, near .*Caf"),
        ("a.csv", "prompt,answer,answer\na,b,c", ", line 1 has two columns called 'answer'"),
        ("a.csv", "question,answer\na,b", ", line 2 has no column 'prompt'.*data.prompt_column"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": b}]', ", line 3 is not valid JSON"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": 7}]', ", line 3, column 'prompt' is 7"),
        ("a.json", '[\n{"prompt": "a"},\n"b"]', ", line 3 has 'b'"),
        ("a.json", '[\n{"prompt": "a"},\n', " is not valid JSON after the item on line 2"),
        ("a.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', " is not valid JSON after the item on line 1"),
        ("a.json", '[{"prompt": "a", "x": ' + "[" * 300 + "]" * 300 + "}]", ", line 1 is nested deeper"),
        pytest.param("a.json", "[" * 100_000, ", line 1 is not valid JSON", id="deep"),
        ("a.json", "[ ]", " has no rows"),
        ("a.parquet", CSV, " is not valid Parquet"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], ": Compressed file ended"),
        ("a.xlsx", "PK", " is in no known format"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named_with_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=f"data.train: .*{name}{message}"):
        read(saved(tmp_path / name, content))


def test_compressed_files_and_a_glob_read_in_the_order_of_their_names(tmp_path):
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    packers["zst"] = lambda content: pa.compress(content, "zstd", asbytes=True)
    for ending, pack in packers.items():
        saved(tmp_path / f"part.csv.{ending}", pack(f"prompt\n{ending}".encode()))
    with zipfile.ZipFile(tmp_path / "part.csv.zip", "w") as archive:
        archive.writestr("part.csv", "prompt\nzip")
    assert [row.prompt for row in rows("part.*")] == ["bz2", "gz", "xz", "zip", "zst"]
    with pytest.raises(DataError, match="no file matches it"):
        read("whole.*")
    with pytest.raises(ConfigError, match=r"data\.train\.split cannot apply"):
        read("part.*", split="test")


def test_a_saved_dataset_gives_the_split_that_is_named():
    splits = {"train": datasets.Dataset.from_list(RECORDS), "dev": datasets.Dataset.from_list(RECORDS[:1])}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert read("saved") == read("saved/train") == RECORDS
    assert read("saved", split="dev") == RECORDS[:1]
    with pytest.raises(DataError, match="no split 'test', only train, dev"):
        read("saved", split="test")


def test_a_folder_of_tables_keeps_its_text_and_its_splits(tmp_path):
    (tmp_path / "set").mkdir()
    saved(tmp_path / "set/train.csv", "prompt,answer\na,007\n")
    saved(tmp_path / "set/test.csv", "prompt,answer\nb,1.50\n")
    assert read("set") + read("set", split="test") == [
        {"prompt": "a", "answer": "007"},
        {"prompt": "b", "answer": "1.50"},
    ]


def test_a_hub_id_gives_the_subset_and_split_that_are_named(tmp_path, monkeypatch):
    """Offline, from the cache that an earlier download would have left."""
    (repository := tmp_path / "sums").mkdir()
    for record, name in zip(RECORDS, ("easy-test", "hard-train", "hard-test"), strict=True):
        pq.write_table(pa.Table.from_pylist([record]), repository / f"{name}.parquet")
    files = [{"split": split, "path": f"hard-{split}.parquet"} for split in ("train", "test")]
    card = [{"config_name": "easy", "data_files": "easy-*"}, {"config_name": "hard", "data_files": files}]
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")
    assert read("sums", subset="easy") + read("sums", subset="hard") == RECORDS[:2]

    (tmp_path / "cache/sums").rename(tmp_path / "cache/someone___sums")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read("someone/sums", subset="hard", split="test") == RECORDS[2:]
    with pytest.raises(DataError, match=r"data\.train: someone/else is no file or folder.*Hub"):
        read("someone/else")


def test_images_stay_encoded_and_parts_keep_only_their_own_keys(tmp_path):
    prompt = [{"role": "user", "content": [{"type": "image", "image": "a.png"}, {"type": "text", "text": "What?"}]}]
    record = {"prompt": prompt, "images": [{"bytes": b"\x89PNG", "path": None}]}
    (folder := tmp_path / "set").mkdir()
    dataset = datasets.Dataset.from_list([record]).cast_column("images", datasets.List(datasets.Image()))
    dataset.to_parquet(folder / "rows.parquet")
    dataset.save_to_disk("saved")
    pq.write_table(pa.Table.from_pylist([record]), "plain.parquet")
    assert read("set/rows.parquet") == read("set") == read("saved") == read("plain.parquet") == [record]
    assert rows("set/rows.parquet")[0].folder == folder


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "list.json"])
def test_rows_are_not_held_in_memory(tmp_path, name):
    WRITERS[name](pd.DataFrame([{"prompt": f"{index} " * 5000} for index in range(1000, 1400)]), tmp_path / name)
    read(tiny.write_rows(tmp_path / "imports.jsonl", RECORDS))
    tracemalloc.start()
    opened = rows(name)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert opened[-1].prompt.startswith("1399 ")
    assert held < (tmp_path / name).stat().st_size / 20


SUMS = "prompt,answer\n1 + 1,2\n2 + 3,5\n"


@pytest.mark.parametrize(
    "content",
    [
        SUMS.replace("2 + 3", "prompt,answer \n2 + 3"),
        SUMS.replace("2 + 3", " Prompt ,ANSWER,,\n2 + 3"),
        "Sums,\n" + SUMS.replace("2 + 3", "Sums,\nprompt,answer\n2 + 3"),
        SUMS + "Total,7\n",
        SUMS + "TOTAL:,\n",
        SUMS + "Total\n",
        SUMS + 'Grand Total,"$1,007.00"\n',
        SUMS.replace("2 + 3", "Subtotal,=SUM(B2:B2)\n2 + 3"),
    ],
)
def test_repeated_headers_and_totals_are_no_rows(tmp_path, content):
    assert read(saved(tmp_path / "rows.csv", content)) == [
        {"prompt": "1 + 1", "answer": "2"},
        {"prompt": "2 + 3", "answer": "5"},
    ]


def test_a_row_that_only_starts_like_a_total_is_kept(tmp_path):
    content = "prompt,answer\nTotal,Gesamt\ntotal,5\nTotal 3 and 4,7\nanswer,6\n"
    assert [row.prompt for row in rows(saved(tmp_path / "rows.csv", content))] == [
        "Total",
        "total",
        "Total 3 and 4",
        "answer",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'prompt\tanswer\n"Say a\t1\nb\t2\nA nail of 3"\t3\n', "lines 2 to 4 each look like a row"),
        ("a.tsv", 'prompt\tanswer\na\t"1\nb\t2"\n', "lines 2 to 3 each look like a row"),
        ("a.csv", 'prompt,answer\n"Say a,1\nb,2\nA nail of 3",3\n', "lines 2 to 4 each look like a row"),
        ("a.csv", SUMS + "answer,prompt\n7,3 + 4\n", "line 4 is the header again, with its columns in another order"),
        ("a.csv", f"```csv\n{SUMS}```\n", "starts with Markdown's ```"),
        ("a.json", '[{"prompt": "a"},\n]', "a comma comes after the last item"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(saved(tmp_path / name, content))


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv"])
def test_quoted_lines_with_delimiters_stay_one_value(tmp_path, name):
    records = [
        {"prompt": "Dear Ann, hello.\nWell, I am here.\nYours", "answer": "a"},
        {"prompt": "Write f.", "answer": "def f():\n\treturn 1"},
    ]
    WRITERS[name](pd.DataFrame(records), tmp_path / name)
    assert read(tmp_path / name) == records


def test_tab_separated_text_needs_no_quoting(tmp_path):
    texts = ['"Cat" in French?', '"Open', "Plain", 'A 3" nail', '"Last']
    content = "prompt\tanswer\n" + "".join(f"{text}\t{number}\n" for number, text in enumerate(texts))
    opened = rows(saved(tmp_path / "rows.tsv", content))
    assert [(row.prompt, row.columns["answer"]) for row in opened] == list(zip(texts, "01234", strict=True))
    assert opened[-1].place.endswith("line 6")


@pytest.mark.parametrize("name", ["rows.jsonl", "list.json"])
@pytest.mark.parametrize("text", [r"\boxed{1}", r"\frac12", r"1 \text{ m}", r"2\times 3", r"$x \neq 1$", r"\sqrt{2}"])
def test_latex_with_single_backslashes_in_json_is_refused(tmp_path, name, text):
    def file(written):
        line = f'{{"prompt": "{written}"}}'
        return saved(tmp_path / name, f"\n{line}" if name.endswith("l") else f"[\n{line}]")

    with pytest.raises(DataError, match=r"line 2 .*a backslash is written twice"):
        read(file(text))
    assert read(file(text.replace("\\", "\\\\"))) == [{"prompt": text}]


def test_tabs_and_line_breaks_in_json_are_meant(tmp_path):
    texts = [
        "if a:\n\text = b\n\tan = 1\neq = 2",
        "d) $5\ne $6",
        "Page\fNext\r\nright\nu = $x$",
        "$a$\ne $b$",
        "\\\nabc",
    ]
    records = [{"prompt": text} for text in texts]
    assert read(tiny.write_rows(tmp_path / "rows.jsonl", records)) == records


def test_a_list_of_objects_may_have_any_json_ending(tmp_path):
    assert read(saved(tmp_path / "rows.jsonl", json.dumps(RECORDS, indent=2))) == RECORDS


def test_code_problems_may_be_a_table_with_a_header_in_words(tmp_path):
    (mbpp,) = rows(saved(tmp_path / "mbpp.csv", 'Text,Test List\nAdd.,"[""assert add(1, 2) == 3""]"\n'))
    assert mbpp.prompt.startswith("Add.\nIt should pass this test:\nassert add(1, 2) == 3\n")
    (apps,) = rows(saved(tmp_path / "apps.csv", "QUESTION,INPUT_OUTPUT\nEcho.,{}\n"))
    assert (apps.prompt[:5], apps.columns) == ("Echo.", {"question": "Echo.", "input_output": "{}"})
