"""Everything that a config names, opened and checked before any weights are read."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from jax.sharding import Mesh

from jaxrl.config.sections import Config
from jaxrl.data.config import DataConfig
from jaxrl.data.encoder import Encoder
from jaxrl.data.examples import Demonstrations, Example, document
from jaxrl.data.prompts import Ids, Limit, Prompts, PromptStream, encode_all
from jaxrl.data.rows import Row, Rows, spread
from jaxrl.data.sets import DataSets
from jaxrl.data.sources import read_rows
from jaxrl.data.vision.images import UnreadableError
from jaxrl.data.vision.pictures import shots_of
from jaxrl.data.vision.processor import Processor
from jaxrl.envs.environments import Environments
from jaxrl.errors import ConfigError, ModelError, naming_key
from jaxrl.rewards.endpoint import Endpoint
from jaxrl.rewards.remote import TEACHER_IS_BLIND
from jaxrl.rewards.scorer import Scorer
from jaxrl.rollout.stops import Stops, check_stop_ids
from jaxrl.sharding.devices import Device, prepare_runtime
from jaxrl.sharding.mesh import make_mesh
from jaxrl.training.extensions import OwnEstimator, OwnLoss
from jaxrl.training.networks import Networks, open_model
from jaxrl.training.optimizer import check_optimizer
from jaxrl.training.reward_models.scoring import open_scorer
from jaxrl.weights.saved_model import SavedModel

# Reading a picture takes far longer than reading a text.
_SURVEY_OF_PICTURES = 512
# Each takes an instance of the environment.
_SURVEY_OF_OPENINGS = 32


@dataclasses.dataclass(frozen=True)
class EvaluationJob:
    config: Config
    mesh: Mesh
    device: Device
    scorer: Scorer
    encoder: Encoder
    eval_sets: dict[str, Prompts[list[int]]]
    """By name; empty if there is nothing to evaluate on."""
    environments: Environments | None
    modules: dict[str, ModuleType]
    """The user's files that were run already."""

    @property
    def stops(self) -> Stops:
        return Stops.of(self.config.rollout, self.encoder)

    def eval_set(self, questions: Rows) -> Prompts[list[int]]:
        encode = _checked(self.encoder, (self.environments or self.encoder).encode, self.config)
        prompts = encode_all(questions, encode, Limit(self.config.data.max_prompt_tokens))
        self.check_rewards_on(questions)
        return prompts

    def check_rewards_on(self, rows: Any, *, needs_scores: bool = True) -> None:
        """Adds the column that `Encoder.shown` does, without reading any picture."""
        seen = dataclasses.replace(rows, columns=(*rows.columns, "images")) if self.encoder.sees else rows
        self.scorer.check(seen, needs_scores=needs_scores)


@dataclasses.dataclass(frozen=True)
class Job(EvaluationJob):
    stream: PromptStream[Any]
    """Of prompts or, for `sft`, of examples."""
    pretrain_stream: PromptStream[Example] | None
    own_estimator: OwnEstimator | None
    own_loss: OwnLoss | None
    remote_teacher: Endpoint | None

    @classmethod
    def open(cls, config: Config, sets: DataSets | None = None, *, evaluates: bool = True) -> "Job":
        """The quickest checks come first."""
        prepare_runtime()
        sets = sets or DataSets(config.data, config.run.seed, vision=config.vision)
        algorithm, modules, rows = config.algorithm, sets.modules, sets.train
        check_optimizer(config.optimizer)
        own = OwnEstimator.find(algorithm.estimator, modules), OwnLoss.find(algorithm.loss, modules)
        teacher = Endpoint(config.teacher, "teacher") if config.teacher.url else None
        job = open_evaluation(config, sets, evaluates=evaluates)
        saved = Networks.open(config, job.device, weights=False).saved
        for section, other in saved.items():
            if section != "model":
                with naming_key(f"{section}.path"):
                    check_vocabulary(other, job.encoder)
                    _check_sight(other, saved["model"], config)
        streams = _training_stream(job, rows), _pretraining_stream(config, job.encoder)
        if teacher and shots_of(streams[0].survey.ids):
            raise ConfigError(TEACHER_IS_BLIND)
        fields: Any = *vars(job).values(), *streams, *own, teacher
        return cls(*fields)


def open_evaluation(config: Config, sets: DataSets, *, evaluates: bool = True) -> EvaluationJob:
    prepare_runtime()
    mesh, data, rollout, named = make_mesh(config.mesh), config.data, config.rollout, sets.eval if evaluates else {}
    model = open_model(config, weights=False)
    check_stop_ids(rollout.stop_ids, model.spec.vocab_size, "rollout.stop_ids")
    with naming_key("model.path"):
        encoder = Encoder(
            model,
            data.chat_template,
            template_kwargs=data.chat_template_kwargs,
            vision=config.vision,
            limit=data.max_prompt_tokens,
        )
    scorer = open_scorer(config, encoder, mesh, sets.modules)
    environments = _open_environments(config, encoder, sets.modules)
    job = EvaluationJob(config, mesh, Device.at_hand(), scorer, encoder, {}, environments, sets.modules)
    job.eval_sets.update({name: job.eval_set(as_questions(rows, config, encoder)) for name, rows in named.items()})
    return job


def as_questions(rows: Rows, config: Config, encoder: Encoder) -> Rows:
    """Takes out the turn to learn where rows may have one: under `sft`, and for a memory, whose stages share rows."""
    may_have_replies = config.algorithm.is_supervised or config.memory.is_on
    return rows.map(_demonstrations(config, encoder).question) if may_have_replies else rows


def _open_environments(config: Config, encoder: Encoder, modules: dict[str, ModuleType]) -> Environments | None:
    settings, limit = config.environment, config.rollout.max_new_tokens
    environments = Environments(settings, encoder, modules, limit) if settings.is_on else None
    if any(it.name == "environment" for it in config.rewards) and not (environments and environments.has_score):
        raise ConfigError(
            "rewards has environment, the default with an environment.name, but no such class has a method score. "
            "Add one, or name another reward."
        )
    return environments


def _training_stream(job: EvaluationJob, rows: Rows) -> PromptStream[Any]:
    config, encoder, algorithm, sample = job.config, job.encoder, job.config.algorithm, spread(rows)
    for row in sample:
        encoder.check(row)
    options: dict[str, Any] = {"seed": config.run.seed}
    if encoder.sees:  # Ids with pictures hold the means to read them, which cannot be sent to another host.
        options |= {"survey": _SURVEY_OF_PICTURES, "shares_encoding": False}
    if not algorithm.is_supervised:
        rows = as_questions(rows, config, encoder)
        job.check_rewards_on(spread(rows), needs_scores=algorithm.uses_scores)
        limit = Limit(config.data.max_prompt_tokens)
        if config.environment.name:
            options["survey"] = _SURVEY_OF_OPENINGS
        return PromptStream(rows, _checked(encoder, (job.environments or encoder).encode, config), limit, **options)
    demonstrations = _demonstrations(config, encoder)
    for row in sample:
        demonstrations.reply(row)
    limit = Limit(config.longest_row, "data.max_prompt_tokens plus rollout.max_new_tokens")
    return PromptStream(rows, _checked(encoder, demonstrations, config), limit, **options)


def _checked(encoder: Encoder, encode: Callable[[Row], Ids], config: Config) -> Callable[[Row], Ids | None]:
    """Of a large source only a sample is checked at the start, so each row is checked as it is used."""

    def check_and_encode(row: Row) -> Ids | None:
        encoder.check(row)
        with contextlib.suppress(*[UnreadableError] * config.vision.skip_unreadable):
            return encode(row)
        return None

    return check_and_encode


def _demonstrations(config: Config, encoder: Encoder) -> Demonstrations:
    all_tokens = config.algorithm.sft_tokens == "all"
    return Demonstrations(encoder, config.data.answer_column, all_tokens, config.rollout.stop_ids)


def _pretraining_stream(config: Config, encoder: Encoder) -> PromptStream[Example] | None:
    if not (pretrain := config.pretrain).data:
        return None
    rows = read_rows(pretrain.data, "pretrain.data", DataConfig(prompt_column=pretrain.column), "pretrain.column")
    limit = Limit(pretrain.max_tokens or config.longest_row)
    encode = functools.partial(document, encoder=encoder, max_tokens=limit.tokens)
    return PromptStream(rows, encode, limit, seed=config.run.seed)


def check_vocabulary(other: SavedModel, encoder: Encoder) -> None:
    """Models of one family may pad their embedding tables differently, so it is the tokens that are compared."""
    ours = encoder.vocabulary
    theirs = Encoder(other, chat_template=False).vocabulary if other.has_tokenizer else ours
    if lacking := [token for token, id_ in ours.items() if theirs.get(token) != id_ or id_ >= other.spec.vocab_size]:
        raise ModelError(
            f"{other.origin} has another vocabulary than the policy, whose token ids it has to read: "
            f"they differ in {len(lacking):,} tokens, such as {min(lacking)!r}."
        )


def _check_sight(other: SavedModel, policy: SavedModel, config: Config) -> None:
    if not policy.spec.vision or config.vision.image_columns == ():
        return
    if not other.spec.vision or Processor.open(other, "image").outcome != Processor.open(policy, "image").outcome:
        raise ModelError(
            f"{other.origin} has to read the policy's tokens, but does not cut pictures into the same ones. "
            "Use a model of the policy's family or, if the data has no pictures, set vision.image_columns: []."
        )
