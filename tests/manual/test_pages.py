"""Follows each page from top to bottom, in a folder where Hub ids name tiny models and runs last two steps."""

import importlib
import importlib.util
import json
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from jaxrl.__main__ import COMMANDS, main
from jaxrl.config.loading import load_config
from jaxrl.config.sections import Config
from jaxrl.training.evaluation_config import evaluation_config
from tests import tiny
from tests.manual import reference
from tests.manual.pages import PAGES, ROOT, anchors, blocks, commands, prose

# The notebook API's page has a test of its own.
FOLLOWED = [page for page in PAGES if page.name != "python.md"]
QUICK_START = ["jaxrl", "train", "--config", "quickstart"]
SMALLER_ROLLOUT = "prompts: 32\n  max_new_tokens: 512", "prompts: 2\n  max_new_tokens: 8"


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def enter(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("jaxrl.config.shipped.ROOT", folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def write_gsm8k(folder):
    """Made-up rows, with the columns, subset and splits of the Hub's."""
    (folder / "main").mkdir(parents=True)
    files = [{"split": split, "path": f"main/{split}.jsonl"} for split in ("train", "test")]
    card = yaml.safe_dump({"configs": [{"config_name": "main", "data_files": files}]})
    (folder / "README.md").write_text(f"---\n{card}---\n")
    for first, file in enumerate(files):
        rows = [{"question": f"{first} plus {n}?", "answer": f"Add them.\n#### {first + n}"} for n in range(4)]
        tiny.write_rows(folder / file["path"], rows)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """With the quick start trained, and a second run to compare it with."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("configs", "data"):
        shutil.copytree(ROOT / name, folder / name)
    for file in folder.glob("configs/*.yaml"):
        file.write_text(re.sub(r"\bsteps: \d+", "steps: 2", file.read_text()))
    test = folder / "data/quickstart/test.jsonl"
    test.write_text("".join(test.read_text().splitlines(keepends=True)[:8]))
    template = tiny.TEMPLATE.replace("'user',", "'system', 'user',")
    model = tiny.write_model(folder / "tiny", template, num_hidden_layers=1, vocab_size=4096)
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-8B", "Qwen/Qwen2.5-0.5B-Instruct"):
        shutil.copytree(model, folder / name)
    write_gsm8k(folder / "openai/gsm8k")
    with pytest.MonkeyPatch.context() as monkeypatch:
        enter(folder, monkeypatch)
        run_command(QUICK_START)
    shutil.copytree(folder / "runs/quickstart", folder / "runs/rloo")
    return folder


def as_jaxrl(words):
    """Returns the arguments of the `jaxrl` command, however it was called, or None for another program."""
    if words[:2] == ["python", "-m"] and words[2].startswith("jaxrl"):
        return [*words[2].split(".")[1:], *words[3:]]
    return words[1:] if words[0] == "jaxrl" else None


def run_command(words):
    if arguments := as_jaxrl(words):
        shortened = [re.sub(r"^run\.steps=\d+$", "run.steps=2", argument) for argument in arguments]
        assert main(shortened) == 0, words
    elif words[:2] == ["python", "-m"] and words[2].startswith("examples."):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(sys, "argv", words[2:])
            monkeypatch.delitem(sys.modules, words[2], raising=False)
            runpy.run_module(words[2], run_name="__main__")
    else:
        check_other_program(words)


def check_other_program(words):
    """These install, test or take minutes, so it is only checked that what they name exists."""
    match words:
        case ["make", target]:
            subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)
        case ["pip", "install", *_, package]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert package in (".", *(f".[{extra}]" for extra in extras))
        case ["python", "-m", module]:
            assert importlib.util.find_spec(f"{module}.__main__")
        case ["python", "-m", "benchmarks", workload]:
            assert workload in importlib.import_module("benchmarks.workloads").WORKLOADS
        case _:
            assert words == ["source", ".venv/bin/activate"], "Put <!-- not run: REASON --> before this block."


def check_arguments(arguments):
    parsed = importlib.import_module(f"jaxrl.{arguments[0]}").make_parser().parse_intermixed_args(arguments[1:])
    if arguments[0] == "evaluate":
        evaluation_config(None, ["model.path=some", *parsed.overrides])
    elif "overrides" in parsed:
        load_config(None, ["model.path=some", *parsed.overrides])


def follow(block, namespace):
    if block.language == "json":
        assert [json.loads(line) for line in block.text.splitlines()]
    if block.file:
        Path(block.file).write_text(block.text.replace(*SMALLER_ROLLOUT))
    elif block.language == "yaml":
        Path("part.yaml").write_text(yaml.safe_dump({"model": {"path": "some"}} | yaml.safe_load(block.text)))
        load_config("part.yaml")
    elif block.language == "sh":
        for words in commands(block.text):
            if block.is_run:
                run_command(words)
            elif arguments := as_jaxrl(words):
                check_arguments(arguments)
    elif block.language == "python" and block.is_run and not is_quoted(block.text):
        exec(compile(block.text, "the page's sample", "exec"), namespace)


def is_quoted(code):
    return any(code in file.read_text() for file in ROOT.glob("jaxrl/**/*.py"))


@each([page for page in FOLLOWED if blocks(page)])
def test_its_commands_and_samples_work(page, checkout, tmp_path, monkeypatch):
    enter(shutil.copytree(checkout, tmp_path / "copy"), monkeypatch)
    namespace = {"__name__": "sample"}
    for block in blocks(page):
        follow(block, namespace)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_in_help_are_valid(command):
    examples = importlib.import_module(f"jaxrl.{command}").make_parser().epilog.partition("\n")[2]
    for words in commands(examples):
        check_arguments(as_jaxrl(words))


@each(PAGES)
def test_its_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"


@each(PAGES)
def test_the_keys_and_configs_that_it_names_exist(page):
    keys = {f"{prefix}.{key}" for _, prefix, kind in reference.sections() for key in kind.model_fields}
    # There, a table's first column has another library's keys.
    text = re.sub(r"^\|.*?\|", "", prose(page), flags=re.M) if page.name == "migrating.md" else prose(page)
    named = re.findall(rf"`((?:{'|'.join(Config.model_fields)})\.[a-z_]+)[`=:]", text)
    files = {name for name in named if name.endswith((".json", ".jsonl", ".py", ".safetensors", ".html", ".md"))}
    assert set(named) - files - keys == set()
    for pattern in re.findall(r"`((?:configs|examples|benchmarks|tests)/[\w.*/-]+)`", prose(page)):
        assert list(ROOT.glob(pattern)), pattern


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(
        re.findall(r"^\| \[.*?\]\((.*?)\)", prose(PAGES[0]), re.M)
    )
