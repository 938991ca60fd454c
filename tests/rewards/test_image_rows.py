"""Rewards and evaluation on rows with images. The patches that are expected are those of transformers' processor."""

import base64
import concurrent.futures
import copy
import gc
import io
import json
import pickle
import string

import numpy as np
import pytest
import safetensors.numpy
import yaml
from PIL import Image
from tokenizers import Tokenizer

import jaxrl
from jaxrl import evaluate
from jaxrl.config.loading import load_config
from jaxrl.data.rows import Row
from jaxrl.data.vision.processor import ImageProcessor
from jaxrl.errors import ModelError
from jaxrl.job.job import Job
from jaxrl.rewards.judge import Judge, JudgeReply
from tests import image_data, tiny
from tests.rewards.scoring import scores_of, serving

CHATS = image_data.conversations()
IMAGES = [part["image"] for part in CHATS["images"][0]["content"] if part["type"] == "image"]
RED, BLUE = Image.new("RGB", (30, 20), (200, 0, 0)), Image.new("RGB", (20, 40), (0, 0, 200))
TOKEN = 17
HELD = []


@pytest.fixture(autouse=True)
def _job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image_data.write_recorded(tmp_path / "model", "qwen2_5_vl")
    tiny.write_rows(tmp_path / "train.jsonl", [{"prompt": "a", "image": None}])
    config = {
        "model": {"path": "model", "dtype": "float32"},
        "data": {"train": "train.jsonl"},
        "rollout": {"prompts": 2, "group_size": 2, "max_new_tokens": 4},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))


def scores(reward, rows, texts, *settings):
    """Each row is given all of `texts`."""
    job = Job.open(load_config("job.yaml", [f"rewards=[{reward}]", *settings]))
    job.reward_manager.load(0)
    shown = [row for row in map(job.encoder.with_decoded_images, rows) for _ in texts]
    return scores_of(
        job.reward_manager, shown, texts * len(rows), [ids_of(text + "<|im_end|>") for text in texts] * len(rows)
    )


def ids_of(text):
    return Tokenizer.from_file("model/tokenizer.json").encode(text).ids


def make_classifier(folder, family):
    """Turns a language model into one whose score is its logit for `TOKEN`."""
    tensors, (file,) = tiny.read_tensors(folder), folder.glob("*.safetensors")
    safetensors.numpy.save_file(tensors | {"score.weight": tensors[head_name(folder)][TOKEN][None]}, file)
    tiny.edit_json(folder / "config.json", architectures=[f"{family}ForSequenceClassification"])


def head_name(folder):
    return min(tiny.read_tensors(folder), key=lambda name: ("lm_head" not in name, "embed_tokens" not in name))


@pytest.mark.long
def test_a_reward_model_of_another_vision_family_sees_images_and_video(tmp_path):
    recorded = image_data.write_recorded(tmp_path / "rm", "qwen3_vl")
    model = jaxrl.load("rm")
    make_classifier(tmp_path / "rm", "Qwen3VL")
    marked = Row("Look:<image> and <image><image>Why?", {"images": IMAGES}, "")
    rows, texts = [marked, *(Row(chat, {}, "") for chat in CHATS.values())], ["ab", "cd"]
    dense = "algorithm.name=reinforce_pp", "shaping.dense_rewards=true"
    found = scores("{name: reward_model, path: rm, per_token: true}", rows, texts, *dense).dense.reshape(4, 2, -1)
    of_prompts = [recorded[f"{name}/logits"][0, -1, TOKEN] for name in ("images", *CHATS)]
    np.testing.assert_allclose(found[..., 0].T, [of_prompts] * 2, atol=1e-4)
    for number, text in enumerate(texts):
        ids = [*recorded["images/input_ids"][0], *ids_of(f"{text}<|im_end|>\n")]
        logits = jaxrl.forward(*model, [ids], recorded["images/pixel_values"], recorded["images/image_grid_thw"])
        np.testing.assert_allclose(found[:2, number, 1:4], [logits[0, [-4, -3, -1], TOKEN]] * 2, atol=1e-4)


def test_a_reward_model_that_cannot_see_reads_the_text_alone(tmp_path):
    folder = tiny.write_model(tmp_path / "rm")
    make_classifier(folder, "Llama")
    chat = [{"role": "user", "content": [{"type": "image", "image": RED}, {"type": "text", "text": "x y"}]}]
    rows = [Row("x <image> y", {"image": RED}, ""), Row(chat, {}, "")]
    want = tiny.critic_values(folder, [*tiny.prompt_ids("x y"), tiny.WORDS.index("z"), tiny.END])[-1]
    np.testing.assert_allclose(scores("{name: reward_model, path: rm}", rows, ["z"]).total, [want] * 2, atol=1e-5)


def test_a_local_judge_sees_each_rows_own_images_and_reads_each_once(tmp_path, monkeypatch):
    recorded = image_data.write_recorded(tmp_path / "judge", "qwen3_vl")
    # It can only say digits, which have a token each. So it never stops, and is cut off.
    tensors, head, digits = tiny.read_tensors("judge"), head_name("judge"), ids_of(string.digits)
    weight = np.zeros_like(tensors[head])
    weight[digits] = np.concatenate([tensors[head][digits[:5]], -tensors[head][digits[:5]]])
    safetensors.numpy.save_file(tensors | {"lm_head.weight": weight}, "judge/model.safetensors")
    tiny.edit_json(tmp_path / "judge/config.json", tie_word_embeddings=False)
    model, grids, texts, want = jaxrl.load("judge"), recorded["images/image_grid_thw"], ["a", "<image>"], []
    patches = np.split(recorded["images/pixel_values"], np.cumsum(grids.prod(1))[:-1])
    for order in ([0, 2], [2, 0]):
        seen = "".join(
            f"<|vision_start|>{'<|image_pad|>' * (grids[index].prod() // 4)}<|vision_end|>" for index in order
        )
        for text in texts:
            ids = ids_of(f"<|im_start|>user\n{seen}Why? {text}<|im_end|>\n<|im_start|>assistant\n")
            for _ in range(6):
                padded, pixels = ids + [TOKEN] * (128 - len(ids)), np.concatenate([patches[index] for index in order])
                ids.append(int(jaxrl.forward(*model, [padded], pixels, grids[order])[0, len(ids) - 1].argmax()))
            want.append(JudgeReply("".join(str(digits.index(id_)) for id_ in ids[-6:]), is_whole=False))
    assert want[:2] != want[2:]

    readings, cut = [], ImageProcessor.patches
    monkeypatch.setattr(ImageProcessor, "patches", lambda *given: readings.append(1) or cut(*given))
    rows = [Row("<image><image>Why?", {"images": IMAGES[::step]}, "") for step in (2, -2)]
    judge = "{name: judge, path: judge, prompt: '{prompt} {completion}', max_new_tokens: 6}"
    replies, verdicts = [], Judge.verdicts
    monkeypatch.setattr(Judge, "verdicts", lambda *given: replies.extend(given[2].values()) or verdicts(*given))
    assert np.isnan(scores(judge, rows, texts).total).all()
    assert replies == want
    assert len(readings) == 4


def test_a_grader_without_an_image_processor_is_refused_before_any_weights_are_read(tmp_path):
    image_data.write_recorded(tmp_path / "judge", "qwen3_vl")
    (tmp_path / "judge/preprocessor_config.json").unlink()
    judge = "rewards=[{name: judge, path: judge, prompt: '{completion}'}]"
    with pytest.raises(ModelError, match=r"rewards\.0\.path: .*preprocessor_config\.json"):
        Job.open(load_config("job.yaml", [judge]))
    assert Job.open(load_config("job.yaml", [judge, "vision.image_columns=[]"])).reward_manager


def described(jpeg):
    with Image.open(io.BytesIO(base64.b64decode(jpeg)), formats=["JPEG"]) as image:
        return image.size, int(np.argmax(image.getpixel((0, 0))))


def media_rows():
    parts = [{"type": "image", "image": BLUE}, {"type": "image"}, {"type": "text", "text": "Hue?"}]
    both = Row([{"role": "user", "content": parts}], {"image": RED}, "")
    return [Row("<image>\nHue?", {"image": RED}, ""), both, Row("Hue?", {"image": None}, "")]


@pytest.mark.parametrize("sends", [True, False])
def test_a_served_judge_is_sent_the_images_before_its_prompt(sends):
    def count_images(request):
        (message,) = request.body["messages"]
        parts = message["content"]
        *images, text = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
        sent.append([described(part["image_url"]["url"].removeprefix("data:image/jpeg;base64,")) for part in images])
        return {"choices": [{"message": {"content": str(len(images) if text["text"] == "Hue? a" else -1)}}]}

    with serving(count_images) as server:
        sent, keys = [], f"url: '{server.url}', model: m, send_images: {sends}, concurrency: 1"
        found = scores(f"{{name: judge, {keys}, prompt: '{{prompt}} {{completion}}'}}", media_rows(), ["a", "a"])
    assert found.total.tolist() == ([1, 1, 2, 2, 0, 0] if sends else [0] * 6)
    assert sent == ([[((30, 20), 0)], [((20, 40), 2), ((30, 20), 0)], []] if sends else [[]])


def test_a_remote_reward_is_sent_the_images_unless_that_is_turned_off():
    with serving(lambda _: {"rewards": [0] * 3}) as server:
        for keys in ("", ", send_images: false"):
            scores(f"{{name: remote, url: '{server.url}'{keys}}}", media_rows(), ["a"])
    sent, blind = (request.body for request in server.requests)
    images = [own and list(map(described, own)) for own in sent.pop("images")]
    assert images == [[((30, 20), 0)], [((20, 40), 2), ((30, 20), 0)], None]
    assert sent == blind and [prompt.count("<|vision_start|>") for prompt in sent["prompts"]] == [1, 2, 0]


def paint(images, image):
    copies = {id(copy) for row_images in images for copy in row_images} | {id(copy) for copy in image}
    reds = [own[0].getpixel((0, 0))[0] for own in images]
    image[0].paste("black", (0, 0, 1, 1))
    return [red * len(copies) for red in reds]


def test_a_function_gets_one_copy_of_an_image_which_no_other_reward_sees():
    name = "tests.rewards.test_image_rows:paint"
    found = scores(f"{name}, {{name: '{name}', alias: again}}", media_rows()[:1], ["a", "b", "c"])
    assert found.parts["paint"].tolist() == found.parts["again"].tolist() == [200] * 3


def count_decoded(height):
    gc.collect()
    pixels = (vars(value).get("_im") for value in gc.get_objects() if issubclass(type(value), Image.Image))
    return sum(data is not None and data.size[1] == height for data in pixels)


class Blind:
    def reset(self, **_):
        return None

    def step(self, action):
        return None, True


@pytest.mark.parametrize(
    "environment", [{}, pytest.param({"name": Blind}, marks=pytest.mark.long)], ids=["one turn", "episodes"]
)
def test_photos_are_not_kept_for_code_that_takes_every_column_and_reads_none(environment):
    def blind(completions, **_):
        held.append(count_decoded(height=301))
        return [0] * len(completions)

    held = []
    image_data.noise_image(401, 301).save("photo.jpg")
    rows = [{"prompt": "a", "image": "photo.jpg", "answer": "b"}] * 2
    trainer = jaxrl.Trainer("job.yaml", data=rows, rewards=[blind, "exact_match"], environment=environment)
    trainer.evaluate(rows)
    assert held == [0]


@pytest.mark.parametrize(
    "use",
    [
        np.asarray,
        copy.copy,
        copy.deepcopy,
        lambda image: pickle.loads(pickle.dumps(image)),
        lambda image: image.resize(image.size),
        lambda image: Image.blend(Image.new("RGB", (300, 200)), image, 1),
        lambda image: image_data.noise_image(300, 200) == image and image,
        lambda image: list(concurrent.futures.ThreadPoolExecutor(8).map(np.asarray, [image] * 8))[-1],
    ],
    ids=["array", "copy", "deep copy", "pickle", "method", "argument", "equality", "threads"],
)
def test_a_function_gets_the_whole_image_however_it_first_uses_it(use):
    def look(**columns):
        seen.append(use(image := columns["image"][0]))
        assert type(image) is Image.Image
        return [0]

    seen, photo = [], image_data.noise_image(300, 200)
    photo.save("photo.png")
    job = Job.open(load_config("job.yaml", rewards=look))
    scores_of(job.reward_manager, [job.encoder.with_decoded_images(Row("a", {"image": "photo.png"}, ""))], ["a"])
    np.testing.assert_array_equal(seen[0], photo)


def width(images, log_metric):
    log_metric("mean_width", np.mean([own[0].width for own in images]))
    HELD.append(count_decoded(height=19))
    return [own[0].width for own in images]


@pytest.mark.long
def test_an_evaluation_gives_rewards_the_images_a_few_rows_at_a_time_and_counts_what_it_skips(tmp_path):
    widths = [20, 21, 22, 23, 29]
    for pixels in widths:
        image_data.noise_image(pixels, 19).save(f"{pixels}.png")
    tiny.write_rows(tmp_path / "eval.jsonl", [{"prompt": "a", "image": f"{stem}.png"} for stem in ["gone", *widths]])
    settings = "data.eval=eval.jsonl", "vision.skip_unreadable=true", "rewards=[tests.rewards.test_image_rows:width]"
    assert evaluate.main(["--config", "job.yaml", "--output=out", "evaluation.samples=2", *settings]) == 0
    answers = map(json.loads, (tmp_path / "out/answers.jsonl").read_text().splitlines())
    assert [answer["score"] for answer in answers] == np.repeat(widths, 3).tolist()
    metrics = json.loads((tmp_path / "out/results.json").read_text())["metrics"]
    assert [metrics[f"eval/{key}"] for key in ("prompts", "skipped", "mean_width")] == [5, 1, 23]
    assert metrics["eval/reward/width"] == pytest.approx(sum(widths) / 6)
    assert max(HELD) == 2
