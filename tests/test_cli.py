import io
import os
import pkgutil
import subprocess
import sys

import pytest

import jaxrl
from jaxrl.__main__ import COMMANDS, main
from tests import tiny


def test_every_module_with_a_command_line_is_a_command():
    modules = [module.name for module in pkgutil.iter_modules(jaxrl.__path__) if not module.ispkg]
    sources = {name: (tiny.ROOT / f"jaxrl/{name}.py").read_text() for name in modules if name != "__main__"}
    assert {name for name, source in sources.items() if "\ndef main(" in source} == set(COMMANDS)


@pytest.mark.parametrize("called", ["jaxrl", "jaxrl train", *(f"jaxrl.{name}" for name in COMMANDS)])
def test_help_has_an_example_as_it_was_called_and_waits_for_no_slow_import(called):
    result = tiny.python("-X", "importtime", "-m", *called.split(), "--help")
    assert result.stdout.startswith(f"usage: python -m {called} ")
    assert f":\n  python -m {called} " in result.stdout.rpartition("\nexample")[2]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"jax", "numpy", "pydantic", "transformers", "huggingface_hub"}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 0, "  generate  Print a model's answer to a prompt\n"),
        ("--version", 0, f"jaxrl {jaxrl.__version__}\n"),
        ("trian --config job.yaml", 2, "Did you mean train?"),
        ("train --run.steps=3", 2, "A config key takes no dashes"),
        ("train --conf job.yaml", 2, "unrecognized arguments: --conf"),
        ("train", 1, "model.path is missing. Set it to a Hub id"),
        ("generate model --no-chat-template", 1, "--no-chat-template needs a PROMPT"),
        ("train job.yaml", 1, "Write --config job.yaml."),
        ("train --config quikstart", 1, "Did you mean quickstart?"),
        ("train --config configs/quickstart.yaml", 1, "Did you mean quickstart?"),
        ("train --config absent.yaml", 1, "Cannot read the config absent.yaml"),
    ],
)
def test_a_slip_on_the_command_line_is_answered_with_the_way_out(tmp_path, monkeypatch, capsys, line, status, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as end:
        sys.exit(main(line.split()))
    printed = capsys.readouterr()
    assert end.value.code == status
    assert message in (printed.err if status else printed.out)


def test_generate_chats_with_the_system_message_and_every_turn_so_far(tmp_path, monkeypatch, capsys):
    template = tiny.TEMPLATE.replace("('user',", "('system', 'user',")
    folder = tiny.write_model(tmp_path, template, tie_word_embeddings=False)
    flags = ["--system", "d e f", "--max-new-tokens", "4"]
    monkeypatch.setattr("sys.stdin", io.StringIO("q\n\nh\n"))
    assert main(["generate", str(folder), *flags]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert main(["generate", str(folder), *flags, "q"]) == 0
    assert capsys.readouterr().out == f"{first}\n"

    model = jaxrl.RolloutModel(folder)
    model.load_weights()
    turns = [("system", "d e f"), ("user", "q"), ("assistant", first), ("user", "h")]
    messages = [{"role": role, "content": content} for role, content in turns]
    prompts = [messages[:2], messages, messages[1:2], [messages[0], messages[3]]]
    *whole, no_system, no_history = (it.text for it in model.generate(prompts, max_new_tokens=4, temperature=0))
    assert [first, second] == whole
    assert first != no_system
    assert second != no_history


def test_a_reader_that_goes_away_causes_no_traceback(tiny_model):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "jaxrl", "train", f"model.path={tiny_model}", "--dry-run"]
    result = subprocess.run(command, cwd=tiny.ROOT, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parity
def test_a_cached_model_shows_no_progress_bar(monkeypatch):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # The Hub's client then draws its bars as in a terminal.
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    name = "'HuggingFaceTB/SmolLM2-135M-Instruct'"
    plain = tiny.python("-c", f"import huggingface_hub as h; h.snapshot_download({name}, allow_patterns='config.json')")
    ours = tiny.python("-c", f"from jaxrl.weights.locate import locate; locate({name}, ('config.json',))")
    assert "Fetching" in plain.stderr
    assert ours.returncode == 0
    assert not any(word in ours.stderr for word in ("Fetching", "Download"))
