"""Training on images."""

import base64
import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml

import jaxrl
from examples import colours
from jaxrl import evaluate, generate, train
from jaxrl.algorithms.objective import SFTBatch, SFTObjective
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.packing import PackShape
from jaxrl.data.rows import Row
from jaxrl.data.vision.media_tokens import media_items_of
from jaxrl.data.vision.processor import ImageProcessor
from jaxrl.errors import ConfigError, DataError, ModelError
from jaxrl.models.trainable import SplitParams, by_path, from_paths, tower_of
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.weights.saved_model import SavedModel
from jaxrl.workers.policy import Policy
from jaxrl.workers.runner import LossTerm, ModelRunner
from jaxrl.workers.update_sizes import UpdateSizes
from tests import image_data, tiny


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image_data.write_recorded(tmp_path / "model", "qwen2_5_vl")
    image_data.write_rows(tmp_path)
    config = {
        "model": {"path": "model", "dtype": "float32"},
        "data": {"train": "train.jsonl"},
        "rewards": ["tests.image_data:share_of_even_ids"],
        "rollout": {"prompts": 4, "group_size": 4, "max_new_tokens": 6},
        "optimizer": {"learning_rate": 0.003},
        "run": {"dir": "run", "steps": 2},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
    return tmp_path


@pytest.fixture
def readings(monkeypatch):
    """Counts the images that are cut into patches for a tower."""
    calls, patches = [], ImageProcessor.patches
    monkeypatch.setattr(ImageProcessor, "patches", lambda *given: calls.append(1) or patches(*given))
    return calls


def runner_for(model, shape):
    sizes = UpdateSizes(shapes=(shape,), shards=1, remat=False, logit_tokens=32, local_axes=(), work_bytes=0)
    return ModelRunner(Policy(InferenceModel(model), SamplingParams()), sizes, make_mesh(MeshConfig()))


@image_data.each_case(long=set(image_data.CASES) - {"qwen3_5", "gemma3"})
def test_packed_log_probs_and_a_gradient_match_transformers(tmp_path, case):
    """Both prompts lie in one pack. The recorded completion is the last of the second, and the only one to count."""
    recorded = image_data.write_recorded(tmp_path, case)
    (model, params), encoder = jaxrl.load(tmp_path), PromptEncoder(SavedModel.open(tmp_path), None)
    rows = Row("Look: <image>", {"image": image_data.noise_image(20, 30)}, ""), image_data.conversations()["images"]
    prompts = [encoder.encode(rows[0]), encoder.encode(Row(rows[1], {}, ""))]
    tokens = np.random.default_rng(0).integers(8, 112, (4, 10))
    tokens[3] = image_data.COMPLETION
    rollout = RolloutBatch(prompts, tokens, np.array([3, 10, 7, 10]))
    runner = runner_for(model, PackShape(sum(map(len, prompts)) + 40, 1, 4, len(prompts[1]), 10))
    leaves = by_path(params)
    weights = SplitParams(*(from_paths({path: leaves[path] for path in by_path(it)}) for it in model.weight_shapes()))
    np.testing.assert_allclose(runner.compute_outputs(weights, rollout)()[3], recorded["images/scores"], atol=1e-4)
    ones, counted = np.ones(4, np.float32), rollout.mask * (np.arange(4) == 3)[:, None]
    term = LossTerm(runner, SFTObjective(""), rollout, SFTBatch(counted, ones, ones), ones > 0)
    grads, _ = term.add_gradient(weights, runner.zeros(), jax.random.key(0))
    expected = recorded["images/patch_gradient"]
    np.testing.assert_allclose(-grads["vision_input"]["kernel"], expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("case", ["qwen2_5_vl", "qwen3_vl"])
def test_a_packed_mixed_batch_has_the_log_probs_and_gradient_of_its_rows_alone(tmp_path, case):
    """The first group is split over two packs, and one completion samples the id of a placeholder."""
    recorded = image_data.write_recorded(tmp_path, case)
    (model, params), encoder = jaxrl.load(tmp_path), PromptEncoder(SavedModel.open(tmp_path), None)
    prompts = [encoder.encode(Row(image_data.conversations()[name], {}, name)) for name in ("images", "text")]
    tokens = np.random.default_rng(0).integers(8, 112, (4, 10))
    tokens[2, 3] = colours.IDS["image_token_id"]
    rollout = RolloutBatch(prompts, tokens, np.full(4, 10))

    def alone(params):
        images, rows = (recorded["images/pixel_values"], recorded["images/image_grid_thw"]), []
        for prompt, group, seen in zip(prompts, tokens.reshape(2, 2, 10).tolist(), (images, ()), strict=True):
            both = [np.concatenate([part, part]) for part in seen]
            logits = jaxrl.forward(model, params, [prompt + ids for ids in group], *both)[:, len(prompt) - 1 : -1]
            rows.append(jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.array(group)[..., None], 2)[..., 0])
        return -jnp.concatenate(rows).sum(), jnp.concatenate(rows)

    expected, log_probs = jax.jit(jax.grad(alone, has_aux=True))(params)
    runner = runner_for(model, PackShape(len(prompts[0]) + 10, 1, 4, len(prompts[0]), 10))
    weights = SplitParams(params, {})
    np.testing.assert_allclose(runner.compute_outputs(weights, rollout)(), log_probs, atol=1e-4)
    ones = np.ones(4, np.float32)
    term = LossTerm(runner, SFTObjective(""), rollout, SFTBatch(rollout.mask, ones, ones), ones > 0)
    grads, _ = term.add_gradient(weights, runner.zeros(), jax.random.key(0))
    assert np.linalg.norm(tiny.flat(tower_of(expected))) > 1
    np.testing.assert_allclose(tiny.flat(grads), tiny.flat(expected), atol=1e-4, rtol=1e-3)


def test_grpo_learns_what_is_only_in_the_image(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    colours.write_model(tmp_path / "runs/colours-task/model")
    colours.write_task(tmp_path / "runs/colours-task")
    config = ["--config", str(tiny.ROOT / "configs/colours.yaml")]
    assert train.main(config) == 0
    before, *_, after = (line["eval/accuracy"] for line in tiny.read_metrics("runs/colours") if "eval/accuracy" in line)
    assert before < 0.35 and after > 0.9
    assert "cut off" not in capsys.readouterr().err
    assert evaluate.main([*config, "model.path=runs/colours", "data.eval=runs/colours-task/shuffled.jsonl"]) == 0
    assert 0.15 < float(capsys.readouterr().out.partition("accuracy ")[2][:5]) < 0.35
    answer = ["runs/colours", "Colour?", "--image", "runs/colours-task/images/258.png", "--max-new-tokens", "1"]
    assert (generate.main(answer), capsys.readouterr().out.lower()) == (0, "b\n")


def test_a_frozen_tower_reads_each_image_once_a_step_and_stays_as_it_was(job, readings):
    trainer = tiny.make_trainer("algorithm={name: ppo, kl_coef: 0.1, minibatches: 2}")
    media_items = len(media_items_of(trainer.job.stream.take(0, 4)[0].ids))
    assert trainer.step().metrics["grad_norm"] > 0
    assert len(readings) == media_items > 0
    before, after = (tiny.bits(tiny.read_tensors(folder)) for folder in ("model", tiny.export(trainer)))
    assert {name for name in before if before[name] == after[name]} == {name for name in before if "visual" in name}


def test_a_trained_tower_moves_and_its_reference_does_not(job):
    trainer = tiny.make_trainer("vision.train=true", "algorithm.kl_coef=0.1", "model.freeze=model.*")
    first, second = (trainer.step().metrics for _ in range(2))
    assert all(path.startswith("vision_") for path in by_path(trainer.state.policy.params))
    assert first["kl"] < 1e-9 < 1e-4 < second["kl"]
    assert max(first["sampler_gap"], second["sampler_gap"]) < 1e-4


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        pytest.param(
            "ernie_vl",
            ["rollout.routing_replay=true", "vision.train=true", "algorithm.balance_coef=0.01"],
            marks=pytest.mark.long,
        ),
        ("qwen3_vl_moe", ["lora.rank=4", "vision.train=true", "shaping.best_of=6", "rollout.slots=5"]),
        pytest.param("qwen3_5_moe", ["vision.train=true", "rollout.slots=5"], marks=pytest.mark.long),
        pytest.param("gemma3", ["rollout.slots=5"], marks=pytest.mark.long),
        pytest.param("gemma4_per_layer", ["lora.rank=4", "vision.train=true"], marks=pytest.mark.long),
    ],
)
def test_sampler_and_trainer_agree_after_an_update_and_a_run_resumes(job, case, settings):
    image_data.write_recorded(job / "model", case)
    command = ["--config", "job.yaml", *settings]
    assert train.main([*command, "run.steps=1"]) == train.main(command) == 0
    assert train.main([*command, "run.dir=unbroken"]) == 0
    (*_, resumed), (*_, unbroken) = (tiny.read_metrics(run, timings=False) for run in ("run", "unbroken"))
    assert (resumed, resumed["grad_norm"] > 0) == (unbroken, True)
    assert tiny.bits(tiny.read_tensors("run/hf")) == tiny.bits(tiny.read_tensors("unbroken/hf"))
    assert resumed["sampler_gap"] < 1e-4 and not resumed.get("experts/disagreement")


class Echo:
    def reset(self):
        self.turns = 0

    def step(self, action):
        self.turns += 1
        self.action = action
        return "again", self.turns == 3

    def score(self):
        return sum(map(ord, self.action)) % 7


@image_data.each_case(["qwen3_5", "gemma4_bidirectional"], long=["gemma4_bidirectional"])
def test_episodes_keep_their_images_from_turn_to_turn(job, case):
    """A recurrent model leaves a prompt's last tokens out of the prefill. Here some images end among those."""
    image_data.write_recorded(job / "model", case)
    template = job / "model/chat_template.jinja"
    template.write_text(template.read_text().replace("assistant\n", "").replace("{{ m.role }}\n", ""))
    prompts = ["a<image>", "<image>a longer question", "<image>b<image>", "no image"]
    rows = [{"prompt": it, "images": ["2-0.png", "2-1.png"][: it.count("<image>")]} for it in prompts]
    tiny.write_rows(job / "train.jsonl", rows)
    environment = "environment={name: 'tests.vision.test_training:Echo', max_turns: 3, max_context_tokens: 256}"
    trainer = tiny.make_trainer(environment, "rewards=[environment]", "rollout={group_size: 2, slots: 3}")
    metrics = trainer.step().metrics
    assert (metrics["episode/turns"], metrics["grad_norm"] > 0) == (3, True)
    assert metrics["sampler_gap"] < 1e-5


def test_sft_lowers_its_loss(job):
    first, *_, last = tiny.metrics_of(6, "algorithm.name=sft")
    assert last["loss"] < first["loss"] / 2


@pytest.mark.long
def test_fifty_steps_of_varied_images_compile_the_tower_for_three_sizes_and_nothing_else(job, caplog):
    rng = np.random.default_rng(0)
    for number in range(40):
        image_data.noise_image(*rng.integers(16, 90, 2).tolist()).save(f"{number}.png")
    tiny.write_rows(job / "train.jsonl", [{"prompt": "a", "image": f"{number}.png"} for number in range(40)])
    trainer = tiny.make_trainer("vision.max_pixels=8192", "rollout.prompt_ids=2")
    trainer.step(), trainer.step()
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        for _ in range(50):
            trainer.step()
    compiled = [record.getMessage() for record in caplog.records if record.getMessage().startswith("Compiling")]
    assert 1 <= len(compiled) <= 2 and all("_forward" in message for message in compiled), compiled


def sizes_of_images(completions, images, log_extra):
    log_extra("sizes", [[image.size for image in own] for own in images])
    return [0] * len(completions)


def test_rewards_get_the_images_and_unreadable_rows_are_skipped_and_counted_if_asked(job):
    image_data.noise_image(30, 20).save("a.png")
    (job / "bad.png").write_bytes((job / "a.png").read_bytes()[:100])
    tiny.write_rows(
        job / "train.jsonl", [{"prompt": "a", "image": it} for it in ("a.png", None, "bad.png", "gone.png")]
    )
    with pytest.raises(DataError, match=r"train\.jsonl, line 3.*bad\.png.*truncated"):
        tiny.make_trainer()
    settings = "vision.skip_unreadable=true", "rewards=[tests.vision.test_training:sizes_of_images]"
    trainer = tiny.make_trainer(*settings, "data.eval=train.jsonl")
    train_batch = trainer.step()
    assert sorted(train_batch.extras["sizes"]) == [[]] * 8 + [[(30, 20)]] * 8
    assert 2 <= train_batch.metrics["data/skipped"] <= 4


def test_what_cannot_see_the_policys_images_is_refused(job, tiny_model):
    image_data.write_recorded(job / "teacher", "qwen3_vl")
    (job / "teacher/preprocessor_config.json").write_text(
        json.dumps(image_data.IMAGE_PROCESSOR | {"image_mean": [0] * 3})
    )
    with pytest.raises(ModelError, match=r"teacher\.path.*images"):
        tiny.make_trainer("algorithm.name=distill", "teacher.path=teacher")
    with pytest.raises(ConfigError, match=r"vision\.train.*no vision tower"):
        tiny.make_trainer(f"model.path={tiny_model}", "vision.train=true", "vision.image_columns=[]")
    with pytest.raises(ConfigError, match=r"Set vision\.train"):
        tiny.make_trainer("lora={rank: 2, targets: qkv}")


@pytest.mark.long
def test_a_split_and_a_replicated_tower_agree_with_one_device(job):
    settings = ["--config", "job.yaml", "vision.train=true", "optimizer.learning_rate=1e-4"]
    script = "from jaxrl.train import main\nfor it in ('true', 'false'):\n"
    script += f"    assert main({settings} + ['mesh.tensor=2', 'vision.replicate=' + it, 'run.dir=run-' + it]) == 0"
    result = tiny.python("-c", script, devices=4)
    assert result.returncode == 0, result.stderr
    alone = tiny.metrics_of(2, *settings[2:])[-1]
    for run in ("true", "false"):
        assert tiny.read_metrics(f"run-{run}")[-1]["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-3)


def test_logs_hold_a_prompts_text_and_not_its_images(job):
    picture = next(path for path in job.rglob("*.png"))
    inline = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    content = [{"type": "image", "image": inline}, {"type": "text", "text": "a b"}]
    tiny.write_rows(job / "train.jsonl", [{"prompt": [{"role": "user", "content": content}]}] * 4)
    (record,) = tiny.make_trainer("trajectories.save=1").step().trajectories
    assert record["prompt"] == [{"role": "user", "content": "a b"}]
