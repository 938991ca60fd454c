"""The report in a real browser."""

import json
import os
import shutil

import pytest
import yaml
from playwright.sync_api import sync_playwright

from jaxrl import report
from jaxrl.reporting import log_file
from tests import tiny
from tests.reporting.hostile import ATTACKS, SECRET, SPELLED, data_of, spelled


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a file. By the test's end, it must have asked for nothing else, logged nothing and run no attack."""
    page, requests, complaints = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)

    def open_(file):
        page.goto(file.as_uri())
        return page

    yield open_
    assert (requests, complaints, page.evaluate("window.attacked")) == ([page.url], [], None)
    assert page.locator("img, a[href^=http]").count() == 0
    page.close()


def lines_of(page, title):
    plot = page.locator(".card", has=page.get_by_role("heading", name=title, exact=True)).locator(".plot")
    traces = plot.evaluate("plot => plot.data.filter(it => !it.fill).map(it => [it.name, it.x, it.y])")
    assert plot.locator(".scatterlayer .trace").count() >= len(traces)
    return {name: dict(zip(steps, values, strict=True)) for name, steps, values in traces}


def logged(run, key):
    return pytest.approx({line["step"]: line[key] for line in tiny.read_metrics(run) if key in line}, rel=1e-5)


def test_the_report_shows_the_run_and_its_text_stays_text(resumed, visit):
    page = visit(resumed.path / "report.html")
    for title, keys in {
        "Reward": ["reward/mean"],
        "Reward parts": ["reward/even_ids", "reward/length"],
        "Evaluation": ["eval/accuracy"],
        "Entropy": ["entropy"],
        "Length in tokens": ["completion/length", "eval/length"],
        "Seconds per phase": ["time/step", "time/rollout", "time/reward", "time/update"],
    }.items():
        assert lines_of(page, title) == {key: logged(resumed.path, key) for key in keys}
    page.click("#others summary")
    page.get_by_role("heading", name=ATTACKS[1]).first.wait_for()

    clip, said = page.locator("#warnings .text").all_text_contents()
    assert "no clip can act" in clip
    assert said == f"https://(hidden)@example.com said {' '.join(SPELLED)}"
    assert "0.3" in page.locator("#config tr", has_text="clip_high").text_content()

    assert page.text_content("output") == "step 5"
    page.fill("#step", "0")
    shown = page.locator(".group").first
    prompt = shown.locator(".prompt .text").first.text_content()
    episodes = [it for it in log_file.read(resumed.path / "trajectories.jsonl") if it["step"] == 1]
    group = sorted((it for it in episodes if spelled(it["prompt"]) == prompt), key=lambda it: -it["advantage"])
    cards = shown.locator(".answer").all()
    assert len({card.bounding_box()["y"] for card in cards[:3]}) == 1, "they are side by side"
    shades = []
    for card, episode in zip(cards, group, strict=True):
        assert float(card.locator(".advantage").text_content()) == pytest.approx(episode["advantage"], rel=0.01)
        assert card.locator(".tokens").text_content().split() == [spelled(it["text"]) for it in episode["tokens"]]
        colours = card.locator(".token").evaluate_all("all => all.map(it => getComputedStyle(it).backgroundColor)")
        alphas = (float(colour.strip(")").split(",")[3]) for colour in colours)
        shades += zip((it["entropy"] for it in episode["tokens"]), alphas, strict=True)
    alphas = [alpha for _, alpha in sorted(shades)]
    assert alphas == sorted(alphas) and alphas[0] < alphas[-1]
    assert all(attack in page.text_content("#groups") for attack in SPELLED)


def test_runs_are_laid_over_each_other(resumed, visit, tmp_path):
    other, name = tmp_path / "<b>&" / "run", f"{tmp_path.name}/<b>&/run"
    other.mkdir(parents=True)
    tiny.write_rows(other / "metrics.jsonl", [{"step": 7, "stage": ATTACKS[0], "reward/mean": 0.5, "kl": 2.0}])
    shutil.copy(resumed.path / "groups.jsonl", other)
    config = yaml.safe_load((resumed.path / "config.yaml").read_text())
    config["model"]["path"] = ATTACKS[0]
    config["environment"]["options"] = {"api_key": SECRET, "urls": [f"https://example.com/a?sig={SECRET}"]}
    (other / "config.yaml").write_text(yaml.safe_dump(config))
    assert report.main([str(resumed.path), str(other), "--output", str(tmp_path / "both.html")]) == 0
    assert SECRET not in (tmp_path / "both.html").read_text(encoding="utf-8")

    page = visit(tmp_path / "both.html")
    assert list(lines_of(page, "Reward").values()) == [logged(resumed.path, "reward/mean"), {7: 0.5}]
    assert page.locator("#differences tr", has_text="model.path").locator("td").all_text_contents() == (
        ["model.path", "model", ATTACKS[0]]
    )
    assert "temperature" not in page.text_content("#differences")
    page.select_option("#run", label=name)
    page.locator("#runs input").first.uncheck()
    assert list(lines_of(page, "Reward").values()) == [{7: 0.5}]
    assert list(lines_of(page, "KL").values()) == [{7: 2}]


def test_a_run_that_has_logged_nothing_has_a_report(visit, tmp_path):
    (tmp_path / "config.yaml").write_text("model: {path: any}")
    assert report.main([str(tmp_path)]) == 0
    page = visit(tmp_path / "report.html")
    assert page.get_by_text("No step has been logged yet.").is_visible()
    assert not page.is_visible("#completions")


def test_the_terminal_gets_text_too(resumed):
    assert SPELLED[2] in resumed.printed.partition("After training")[2], "in a prompt or a completion"
    assert f"said {' '.join(SPELLED)}" in resumed.printed
    assert not set(resumed.printed) & set("\x1b\x07\x9b\u202e")


def test_the_command_rebuilds_what_the_run_wrote_from_files_that_were_saved_on_windows(resumed, tmp_path):
    copy = shutil.copytree(resumed.path, tmp_path / "run", ignore=shutil.ignore_patterns("wandb", "report.html"))
    for name in ("metrics.jsonl", "groups.jsonl", "config.yaml"):
        (copy / name).write_text((copy / name).read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "half a li')
    before = (copy / "metrics.jsonl").read_bytes()
    assert report.main([str(copy)]) == 0
    assert data_of(copy) == data_of(resumed.path)
    assert (copy / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("file", "text", "arguments", "message"),
    [
        ("", "", ["absent"], "absent is not a folder"),
        ("", "", ["memory://runs/a"], "memory://runs/a is in a bucket"),
        ("", "", [".."], "has no config.yaml"),
        ("", "", [".", "--output", "metrics.jsonl"], "it should name an HTML file"),
        ("", "", [".", "--output", "config.yaml/a.html"], "Cannot write config.yaml/a.html"),
        ("config.yaml", "a: [", ["."], "config.yaml is not valid YAML"),
        ("metrics.jsonl", '{"step": 1}\r{"step": 2}\r', ["."], "metrics.jsonl, line 1, is not a step's record"),
        ("metrics.jsonl", '{"step": 1.0}\n{"step": "2"}\n', ["."], "metrics.jsonl, line 2, is not a step's record"),
        ("groups.jsonl", json.dumps({"step": 1, "prompt": []}), ["."], "groups.jsonl, line 1: size is missing"),
        ("warnings.jsonl", '{"step": 1}\n', ["."], "warnings.jsonl, line 1, has no message"),
    ],
)
def test_what_cannot_be_read_or_written_is_named(tmp_path, monkeypatch, capsys, file, text, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text("model: {path: any}")
    (tmp_path / (file or "unused")).write_text(text)
    assert report.main(arguments) == 1
    assert message in capsys.readouterr().err
