import re

import pytest

from jaxrl import train
from jaxrl.config.loading import load_config
from jaxrl.job.job import Job
from jaxrl.rewards.manager import TrainerState
from tests import image_data, tiny

GSM8K = tiny.ROOT.parent / "shared/data/gsm8k/test.jsonl"


def dry_run(capsys, *arguments):
    assert train.main(["--config", "job.yaml", "--dry-run", *arguments]) == 0
    return re.sub(" +", " ", capsys.readouterr().out)


def test_a_dry_run_shows_a_prompt_the_lengths_and_what_is_dropped(job, capsys):
    tiny.write_rows(job / "train.jsonl", [{"prompt": "a " * count} for count in (1, 3, 40, 5, 7)])
    printed = dry_run(capsys, "data={max_prompt_tokens: 20, input_template: 'q {prompt}', eval: eval.jsonl}")
    assert "train.jsonl, line 1, as the model reads it:\n | <bos> <user> q a <end> <assistant>\n" in printed
    assert re.search(r"train train 5 1 6 10 45 45\s+eval eval eval 6 0 ", printed)
    assert "Dropped, with 45 tokens: data.train: train.jsonl, line 3" in printed
    assert not (job / "run").exists()


def test_a_dry_run_counts_an_images_placeholders_and_the_rows_that_are_skipped(job, capsys):
    image_data.write_recorded(job / "seeing", "qwen2_5_vl")
    image_data.noise_image(32, 24).save("a.png")
    tiny.write_rows(job / "train.jsonl", [{"prompt": "aa", "image": name} for name in ("a.png", "gone.png")])
    printed = dry_run(capsys, "model.path=seeing", "vision.skip_unreadable=true")
    assert "| <|vision_start|><|image_pad|>*12<|vision_end|>aa<|im_end|>" in printed
    assert "Skipped as unreadable: 1 row(s) of train." in printed


def test_a_dry_run_shows_which_sources_references_fail_a_rule(job, capsys):
    answers = {"good": ["1", "22"], "mixed": ["3", "four"]}
    rows = [{"prompt": "a", "answer": one, "data_source": name} for name in answers for one in answers[name]]
    tiny.write_rows(job / "train.jsonl", rows)
    printed = dry_run(capsys, r"rewards=[exact_match, {name: regex, pattern: '\d'}, tests.tiny:length]")
    assert re.findall(r"train (\w+) (\w+) (\d\.\d+)", printed) == [
        ("good", "exact_match", "1.000"),
        ("good", "regex", "1.000"),
        ("mixed", "exact_match", "1.000"),
        ("mixed", "regex", "0.500"),
    ]


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not part of the repository")
@pytest.mark.parametrize("file", sorted(tiny.ROOT.glob("configs/gsm8k*.yaml")), ids=lambda file: file.name)
def test_the_gsm8k_configs_reward_the_answer_that_they_ask_for(tmp_path, file):
    model = tiny.write_model(tmp_path, template=tiny.TEMPLATE + "{{ '' if enable_thinking or reasoning_effort }}")
    overrides = [f"model.path={model}", f"data.train={GSM8K}", "data.max_rows=1", "data.eval=null"]
    job = Job.open(load_config(file, overrides))
    (row,) = job.stream.rows
    assert row.prompt.startswith("Janet") and row.prompt.endswith("\\boxed{}.")
    scores = job.reward_manager([row] * 2, ["So \\boxed{18}.", "So \\boxed{9}."], [[6], [6]], TrainerState())
    assert scores.total.tolist() == [1, 0]
