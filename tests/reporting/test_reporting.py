import json

from jaxrl.reporting import console, log_file


def test_text_from_a_model_stays_text(capsys):
    console.show_table(["completion"], [["[red]a[/red] \x1b[2J \x9b1m :smile:"]])
    console.print_message("b\x1b]0;title\x07\nc")
    assert capsys.readouterr().out.split() == (
        [r"completion", r"[red]a[/red]", r"\x1b[2J", r"\x9b1m", r":smile:", r"b\x1b]0;title\x07", r"c"]
    )


def test_the_log_is_strict_json_and_nothing_displaces_its_step(tmp_path):
    log_file.append_step(tmp_path / "log", 3, {"step": 9, "a": float("nan"), "b": float("inf"), "c": 1.5})
    assert json.loads((tmp_path / "log").read_text()) == {"step": 3, "c": 1.5}
