"""Everything that a config names, opened and checked before any weights are read."""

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
from jaxrl.errors import ModelError
from jaxrl.rewards.scorer import Scorer
from jaxrl.rollout.stops import Stops, check_stop_ids
from jaxrl.sharding.devices import Device, prepare_runtime
from jaxrl.sharding.mesh import make_mesh
from jaxrl.training.extensions import OwnEstimator, OwnLoss
from jaxrl.training.networks import Networks, naming_key, open_model
from jaxrl.training.optimizer import check_optimizer
from jaxrl.weights.saved_model import SavedModel


@dataclasses.dataclass(frozen=True)
class EvaluationJob:
    config: Config
    mesh: Mesh
    device: Device
    scorer: Scorer
    encoder: Encoder
    eval_sets: dict[str, Prompts[list[int]]]
    """By name; empty if there is nothing to evaluate on."""

    @property
    def stops(self) -> Stops:
        return Stops.of(self.config.rollout, self.encoder)


@dataclasses.dataclass(frozen=True)
class Job(EvaluationJob):
    stream: PromptStream[Any]
    """Of prompts or, for `sft`, of examples."""
    pretrain_stream: PromptStream[Example] | None
    own_estimator: OwnEstimator | None
    own_loss: OwnLoss | None

    @classmethod
    def open(cls, config: Config) -> "Job":
        """The quickest checks come first."""
        prepare_runtime()
        algorithm, modules = config.algorithm, dict[str, ModuleType]()
        sets = DataSets(config.data, config.run.seed, modules)
        rows = sets.train
        check_optimizer(config.optimizer)
        own = OwnEstimator.find(algorithm.estimator, modules), OwnLoss.find(algorithm.loss, modules)
        job = open_evaluation(config, sets)
        for section, other in Networks.open(config, job.device, weights=False).saved.items():
            if section != "model":
                with naming_key(f"{section}.path"):
                    _check_vocabulary(other, job.encoder)
        streams = _training_stream(job, rows), _pretraining_stream(config, job.encoder)
        return cls(config, job.mesh, job.device, job.scorer, job.encoder, job.eval_sets, *streams, *own)


def open_evaluation(config: Config, sets: DataSets) -> EvaluationJob:
    prepare_runtime()
    mesh, data, rollout, named = make_mesh(config.mesh), config.data, config.rollout, sets.eval
    dense_limit = rollout.max_new_tokens if config.shaping.dense_rewards else None
    scorer = Scorer(config.rewards, data.answer_column, dense_limit, sets.modules)
    model = open_model(config, weights=False)
    check_stop_ids(rollout.stop_ids, model.spec.vocab_size, "rollout.stop_ids")
    with naming_key("model.path"):
        encoder = Encoder(model, data.chat_template, template_kwargs=data.chat_template_kwargs)
    encode, prompts = _checked(encoder, encoder.encode), {}
    for name, rows in named.items():
        if config.algorithm.is_supervised:
            rows = rows.map(_demonstrations(config, encoder).question)
        prompts[name] = encode_all(rows, encode, Limit(data.max_prompt_tokens))
        scorer.check(rows)
    return EvaluationJob(config, mesh, Device.at_hand(), scorer, encoder, prompts)


def _training_stream(job: EvaluationJob, rows: Rows) -> PromptStream[Any]:
    config, encoder, algorithm, sample = job.config, job.encoder, job.config.algorithm, spread(rows)
    for row in sample:
        encoder.check(row)
    if not algorithm.is_supervised:
        job.scorer.check(sample, needs_scores=algorithm.uses_scores)
        limit = Limit(config.data.max_prompt_tokens)
        return PromptStream(rows, _checked(encoder, encoder.encode), limit, seed=config.run.seed)
    demonstrations = _demonstrations(config, encoder)
    for row in sample:
        demonstrations.reply(row)
    limit = Limit(config.longest_row, "data.max_prompt_tokens plus rollout.max_new_tokens")
    return PromptStream(rows, _checked(encoder, demonstrations), limit, seed=config.run.seed)


def _checked(encoder: Encoder, encode: Callable[[Row], Ids]) -> Callable[[Row], Ids]:
    """Of a large source only a sample is checked at the start, so each row is checked as it is used."""

    def check_and_encode(row: Row) -> Ids:
        encoder.check(row)
        return encode(row)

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


def _check_vocabulary(other: SavedModel, encoder: Encoder) -> None:
    """Models of one family may pad their embedding tables differently, so it is the tokens that are compared."""
    ours = encoder.vocabulary
    theirs = Encoder(other, chat_template=False).vocabulary if other.has_tokenizer else ours
    if lacking := [token for token, id_ in ours.items() if theirs.get(token) != id_ or id_ >= other.spec.vocab_size]:
        raise ModelError(
            f"{other.origin} has another vocabulary than the policy, whose token ids it has to read: "
            f"they differ in {len(lacking):,} tokens, such as {min(lacking)!r}."
        )
