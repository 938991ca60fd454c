"""Rewards whose model runs on the run's own mesh: classifiers through `Passes`, and judges through the sampler."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.config.sections import Config, UpdateConfig
from jaxrl.data.completions import Completions
from jaxrl.data.encoder import Encoder
from jaxrl.data.packing import shared_opening
from jaxrl.data.rows import Row
from jaxrl.data.turns import power_of_two
from jaxrl.data.vision.media import Shown, pictures_in, text_alone
from jaxrl.data.vision.pictures import Illustrated, Picture
from jaxrl.data.vision.processor import Processor
from jaxrl.errors import ModelError
from jaxrl.kernels.attention import Kernel
from jaxrl.models.decoder import Decoder, placed_weights
from jaxrl.models.tuning import Weights
from jaxrl.rewards.alignment import last_whole_tokens, places_in
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.judge import Judge, Question, as_plain_text
from jaxrl.rewards.responses import Responses
from jaxrl.rewards.reward import Batch, Episode, Reward
from jaxrl.rewards.scorer import Scorer
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.sampler import sample
from jaxrl.rollout.sampling import Sampling
from jaxrl.rollout.served import Served
from jaxrl.rollout.sizes import SamplerSizes, choose_sizes, width_class
from jaxrl.rollout.stops import Stops
from jaxrl.rollout.viewer import tower_work_bytes
from jaxrl.sharding.devices import Device, explaining_memory, on_device, on_host
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import bytes_per_device
from jaxrl.training.networks import choose_kernel, naming_key
from jaxrl.training.passes import Passes
from jaxrl.training.policy import Critic, Policy
from jaxrl.training.update_sizes import UpdateSizes, Workload, choose_update_sizes
from jaxrl.weights.reading import read_model
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.tuned import read_tuned

_HEAD = "score"
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
# Room for the end of a turn.
_CLOSING_TOKENS = 8
# Lengths under another tokenizer were not surveyed, so widths are powers of two, from this one up.
_LEAST_WIDTH = 32


def open_scorer(config: Config, encoder: Encoder, mesh: Mesh, modules: dict[str, ModuleType]) -> Scorer:
    """Opens the reward models and their tokenizers. `Scorer.load` reads their weights."""
    graders, has_pictures = open_graders(config, Device.at_hand()), encoder.sees and config.vision.image_columns != ()
    for grader in (grader for grader in graders if has_pictures and grader.saved.spec.vision):
        with naming_key(f"{grader.key}.path"):
            Processor.open(grader.saved, "image")
    models = [LocalJudge(it, mesh) if it.is_judge else Classifier(it, mesh, encoder) for it in graders]
    dense_limit = config.rollout.max_new_tokens if config.shaping.dense_rewards else None
    column, scoring = config.data.answer_column, config.scoring
    return Scorer(config.rewards, column, dense_limit, modules, scoring=scoring, encoder=encoder, models=models)


def open_graders(config: Config, device: Device) -> list["Grader"]:
    """Needs no more of each model than its `config.json`."""
    rewards = {f"rewards.{index}": reward for index, reward in enumerate(config.rewards) if reward.path}
    return [Grader(config, reward, key, device, _open(reward, key, weights=False)) for key, reward in rewards.items()]


def _open(reward: RewardConfig, key: str, *, weights: bool) -> SavedModel:
    with naming_key(f"{key}.path"):
        head = None if reward.name == "judge" else _HEAD
        saved = SavedModel.open(str(reward.path), weights=weights, head_name=head)
        if head is None:
            return saved
        architectures, labels = saved.config.get("architectures"), len(saved.config.get("id2label") or [0])
        if architectures and saved.family.classifier not in architectures:
            raise ModelError(
                f"{reward.path} is a {architectures[0]}, but a reward_model is a {saved.family.classifier}. "
                "To have a language model grade, use the reward judge."
            )
        if labels != 1:
            raise ModelError(
                f"{reward.path} has {labels} labels in its config.json, but a reward_model gives one score."
            )
        return dataclasses.replace(saved, spec=dataclasses.replace(saved.spec, scalar_head=True))


@dataclasses.dataclass(frozen=True)
class Grader:
    """A reward's model, described but not yet read."""

    run: Config
    config: RewardConfig
    key: str
    device: Device
    saved: SavedModel

    @property
    def is_judge(self) -> bool:
        return self.config.name == "judge"

    @property
    def model(self) -> Decoder:
        spec = dataclasses.replace(self.saved.spec, draft=None)
        return Decoder(spec, self.device.compute_type(self.run.model.dtype), replicates_tower=self.run.vision.replicate)

    @property
    def kernel(self) -> Kernel:
        return choose_kernel(self.run, self.model.dtype, self.saved)

    def encoder(self, chat_template: bool | None) -> Encoder:
        """It looks for no pictures of its own, but is shown the policy's, and fits them within the same limits."""
        vision = self.run.vision.model_copy(update={"image_columns": (), "video_columns": ()})
        kwargs, limit = self.config.chat_template_kwargs, self.run.data.max_prompt_tokens
        with naming_key(f"{self.key}.path"):
            return Encoder(self.saved, chat_template, template_kwargs=kwargs, key=self.key, vision=vision, limit=limit)

    def weight_bytes(self, mesh: AnyMesh) -> int:
        return bytes_per_device(Served(self.model).shapes(mesh) if self.is_judge else placed_weights(self.model, mesh))

    def work_bytes(self, prompt_width: int, mesh: AnyMesh, reserved: int) -> int:
        """An estimate: it counts the policy's tokens, and one for every three characters of a judge's prompt."""
        limit = self.run.rollout.max_new_tokens
        tower = tower_work_bytes(self.model, prompt_width, mesh, self.device.is_cpu, backward=False)
        if not self.is_judge:
            return max(self.pass_sizes(prompt_width, limit, mesh, reserved).work_bytes, tower)
        sizes = self.sampler_sizes(prompt_width + limit + len(str(self.config.prompt)) // 3, mesh, reserved)
        return sizes.cache_bytes + sizes.work_bytes + tower

    def pass_sizes(self, prompt_tokens: int, completion_tokens: int, mesh: AnyMesh, reserved: int) -> UpdateSizes:
        rollout = self.run.sampled
        width = width_class(completion_tokens, usual=rollout.max_new_tokens + _CLOSING_TOKENS)
        workload = Workload(
            rollout.prompts, rollout.group_size, power_of_two(prompt_tokens, _LEAST_WIDTH), width, is_sampled=True
        )
        return choose_update_sizes(self.model, UpdateConfig(remat=True), workload, mesh, self.device, reserved)

    def sampler_sizes(self, prompt_tokens: int, mesh: AnyMesh, reserved: int) -> SamplerSizes:
        episodes = self.run.sampled.prompts * self.run.sampled.group_size
        rollout = RolloutConfig(prompts=episodes, group_size=1, max_new_tokens=self.config.max_new_tokens)
        return choose_sizes(
            Served(self.model), rollout, power_of_two(prompt_tokens, _LEAST_WIDTH), mesh, self.device, reserved
        )

    def read(self, mesh: Mesh) -> Any:
        """Returns a judge's parameters in the sampler's form, and a classifier's `Weights`."""
        saved, model = _open(self.config, self.key, weights=True), self.model
        weights: Any
        with naming_key(f"{self.key}.path"):
            if self.is_judge:
                weights = read_model(saved, mesh, model.dtype, for_sampling=True)
                weights.pop("draft", None)
            else:
                weights = read_tuned(saved, model, mesh, np.random.default_rng(0), dtype=None)
        return on_host(weights) if self.run.update.offload_frozen else weights


class _Reading(NamedTuple):
    ids: list[int]
    wanted: np.ndarray
    """The tokens at which the head is read, in order."""
    prompt_length: int


def _shared_prompt(group: Sequence[_Reading]) -> list[int]:
    shared, ids = shared_opening([[*it.ids[: it.prompt_length], 0] for it in group]), group[0].ids
    return ids.opening(len(shared)) if isinstance(ids, Illustrated) else shared


class Classifier(Reward):
    """A sequence classifier of one label. It reads the row's conversation and the reply under its own template."""

    def __init__(self, grader: Grader, mesh: Mesh, policy_encoder: Encoder):
        super().__init__(grader.config, grader.key)
        self._grader, self._mesh, self._policy_encoder = grader, mesh, policy_encoder
        self._encoder = grader.encoder(False if grader.run.data.chat_template is False else None)
        self._special_tokens = self._encoder.special_tokens
        self._padding = grader.saved.family.text_keys(grader.saved.config).get("pad_token_id")

    def check(self, row: Row) -> bool:
        if not self._encoder.is_templated and (row.system_prompt or not isinstance(row.prompt, str)):
            raise ModelError(
                f"{self.key}.path: {self.config.path} has no chat template for the messages of {row.place}."
            )
        return True

    def load(self, reserved: int) -> None:
        self._weights: Weights = self._grader.read(self._mesh)
        self._reserved, self._network = reserved, Critic(self._grader.model, self._grader.kernel)

    def score(self, batch: Batch) -> list[Any]:
        by_row = itertools.groupby(batch.episodes, lambda episode: id(episode.row))
        heads = self._heads([self._readings(episodes) for _, episodes in by_row])
        return heads if self.config.per_token else [values[-1] for values in heads]

    def _readings(self, group: Iterable[Episode]) -> list[_Reading]:
        first, *others = group
        row, pictures = self._encoder.illustrate(first.row if self._encoder.sees else text_alone(first.row))
        return [self._reading(episode, row, pictures) for episode in (first, *others)]

    def _reading(self, episode: Episode, row: Row, pictures: Sequence[Picture]) -> _Reading:
        reply = as_plain_text(episode.text, self._special_tokens)
        text, closing = self._text(row, reply), self._text(row, _MARK).rpartition(_MARK)[2]
        ids, ends = self._encoder.tokenise(text, row.place, templated=self._encoder.is_templated)
        # As in transformers, which cannot tell a last token from padding if the two have one id.
        while len(ids) > 1 and ids[-1] == self._padding:
            ids, ends = ids[:-1], ends[:-1]
        ids, repeats = self._encoder.expand(ids, pictures, row.place)
        places = places_in(text.removesuffix(closing), episode.text)
        characters = [0, *self._policy_encoder.token_ends(episode.ids)][:-1] if self.config.per_token else [0]
        earlier = last_whole_tokens(np.repeat(ends, repeats), places[np.minimum(characters, len(episode.text))])
        return _Reading(ids, np.append(earlier, len(ids) - 1), earlier[0] + 1)

    def _text(self, row: Row, reply: str) -> str:
        if not self._encoder.is_templated:
            self.check(row)
            return f"{row.prompt}{reply}"
        return self._encoder.render(
            [*row.messages, {"role": "assistant", "content": reply}], row.place, open_turn=False
        )

    def _heads(self, groups: Sequence[Sequence[_Reading]]) -> list[np.ndarray]:
        """A group's prompt is computed once. A critic gives the value before each token, so one more is added."""
        prompts = list(map(_shared_prompt, groups))
        rests = {
            (number, member): [*reading.ids[len(prompts[number]) :], 0]
            for number, group in enumerate(groups)
            for member, reading in enumerate(group)
        }
        sizes = self._grader.pass_sizes(
            max(map(len, prompts)), max(map(len, rests.values())), self._mesh, self._reserved
        )
        length = np.zeros((len(groups), max(map(len, groups))), np.int32)
        tokens = np.zeros((*length.shape, sizes.shapes[0].completion_width), np.int32)
        for at, rest in rests.items():
            tokens[at][: len(rest)], length[at] = rest, len(rest)
        completions = Completions(prompts, tokens.reshape(length.size, -1), length.ravel())
        with explaining_memory(f"scoring with {self.title}", "use a smaller one, or more devices"):
            values = Passes(self._network, sizes, self._mesh).start(on_device(self._weights), completions)()
        values = values.reshape(tokens.shape)
        return [values[n, m][groups[n][m].wanted - len(prompts[n]) + 1] for n, m in rests]


class LocalJudge(Judge):
    def __init__(self, grader: Grader, mesh: Mesh):
        super().__init__(grader.config, grader.key, grader.run.data.answer_column)
        self._grader, self._mesh, self._encoder = grader, mesh, grader.encoder(None)
        self.special_tokens, self.sees = self._encoder.special_tokens, self._encoder.sees

    def load(self, reserved: int) -> None:
        self._params, self._reserved = self._grader.read(self._mesh), reserved
        self._step = Policy(Served(self._grader.model), Sampling(temperature=0), self._grader.kernel).decode_step

    def score(self, batch: Batch) -> list[float | None]:
        if not (questions := self.questions(batch)):
            return self.verdicts(batch, {})
        prompts, stops = self._encode(questions), Stops(self._encoder.stop_ids)
        sizes = self._grader.sampler_sizes(max(map(len, prompts)), self._mesh, self._reserved)
        params, key = on_device(self._params), jax.random.key(0)
        rollout = sample(self._step, sizes, self._mesh, params, prompts, key=key, stops=stops, keep_features=True)
        rows, ids = [Row(it.text, {}, row.place) for it, row in questions.items()], rollout.completions
        replies = Responses(self._encoder)(rows, self._encoder.decode(ids), ids)
        return self.verdicts(batch, dict(zip(questions, replies, strict=True)))

    def _encode(self, questions: dict[Question, Row]) -> list[list[int]]:
        """The questions about a row share its pictures, so that the tower reads each once."""
        pictures, prompts = {0: list[Picture]()}, []
        for (text, pictured_row), row in questions.items():
            media = pictures_in(row) if pictured_row else []
            if pictured_row not in pictures:
                alone = Shown("", {}, row.place, turns=[{"role": "user", "content": media}])
                pictures[pictured_row] = self._encoder.illustrate(alone)[1]
            asked = Shown(text, {}, row.place, turns=[{"role": "user", "content": [*media, text]}])
            prompts.append(self._encoder.encode_around(asked, pictures[pictured_row]))
        return prompts
