"""Opens and checks everything that a config names, before any weights are read."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.config import DataConfig
from jaxrl.data.datasets import DataSets
from jaxrl.data.encoder import PromptEncoder, TooLongError
from jaxrl.data.positions import PositionLimit
from jaxrl.data.prompts import PromptBatch, PromptStream, TokenLimit, encode_all
from jaxrl.data.readers.hints import with_hint
from jaxrl.data.readers.problems import PROBLEMS
from jaxrl.data.readers.sources import read_rows
from jaxrl.data.rows import Row, Rows, sample_evenly
from jaxrl.data.sft import SFTEncoder, SFTExample, document, without_reply
from jaxrl.data.vision.images import UnreadableError
from jaxrl.data.vision.media_tokens import media_items_of
from jaxrl.data.vision.processor import ImageProcessor
from jaxrl.envs.factory import EnvFactory
from jaxrl.errors import ConfigError, DataError, ModelError, error_prefix
from jaxrl.job.custom import CustomEstimator, CustomLoss
from jaxrl.job.preferences import check_pairs, open_pair_encoder, warn_without_classifier
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.endpoint import Endpoint
from jaxrl.rewards.manager import RewardManager
from jaxrl.rewards.remote import TEACHER_IS_BLIND
from jaxrl.rewards.reward import TrainerState
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.engine import MakeEngine
from jaxrl.rollout.episodes import EpisodeFactory, OpenRollout
from jaxrl.rollout.stops import StopCriteria, check_stop_ids
from jaxrl.sharding.devices import Device, prepare_runtime
from jaxrl.sharding.mesh import make_mesh
from jaxrl.user_code import require_package
from jaxrl.weights.saved_model import SavedModel
from jaxrl.workers.model_set import ModelSet, open_model
from jaxrl.workers.optimizer import check_optimizer
from jaxrl.workers.progress import Progress, StepSchedule
from jaxrl.workers.reward_models.scoring import open_reward_manager

logger = logging.getLogger(__name__)
# How many rows are encoded to estimate the data's lengths. Reading an image takes far longer than reading a text.
_LENGTH_SAMPLE_OF_IMAGES = 512
# Each opening prompt takes an instance of the environment.
_LENGTH_SAMPLE_OF_OPENINGS = 32


@dataclasses.dataclass(frozen=True)
class EvaluationJob:
    """What evaluation needs besides weights: the devices, the tokenizer, the data, rewards and environments."""

    config: Config
    mesh: Mesh
    device: Device
    reward_manager: RewardManager
    encoder: PromptEncoder
    eval_sets: dict[str, PromptBatch[list[int]]]
    """The encoded evaluation sets by name; empty if there is nothing to evaluate on."""
    loss_sets: dict[str, PromptBatch[SFTExample]]
    """The evaluation sets as a supervised run would learn them, for its validation loss."""
    environments: EpisodeFactory | None
    modules: dict[str, ModuleType]
    """The user's files that were run already."""
    positions: PositionLimit
    """The shortest context length among the models that read the policy's tokens."""

    @property
    def stops(self) -> StopCriteria:
        return StopCriteria.of(self.config.rollout, self.encoder)

    @property
    def in_lockstep(self) -> bool:
        """Whether the engine schedules episodes by counts alone."""
        deterministic = self.config.run.deterministic
        return self.device.is_cpu if deterministic is None else deterministic

    def generate(
        self,
        make_engine: MakeEngine,
        config: RolloutConfig,
        rows: Sequence[Row],
        prompt_ids: Sequence[Sequence[int]],
        key: PRNGKeyArray,
    ) -> RolloutBatch:
        """Samples a group for each row: single replies or, if the job has an environment, whole episodes."""
        with OpenRollout(self.environments, config, rows, prompt_ids, key) as rollout:
            make_engine(rollout.prompt_ids).run(rollout.requests)
            return self.with_texts(rollout.finish())

    def with_texts(self, batch: RolloutBatch) -> RolloutBatch:
        return dataclasses.replace(batch, texts=self.encoder.decode(batch.last_turn_ids, self.stops.ids))

    def eval_set(self, questions: Rows) -> PromptBatch[list[int]]:
        """Encodes rows for evaluation, and checks that the rewards can score them."""
        prompts = encode_all(questions, _prompt_encoding(self, self._eval_limit), self._eval_limit)
        self.check_rewards_on(questions)
        return prompts

    @functools.cached_property
    def _eval_limit(self) -> TokenLimit:
        section = "evaluation" if self.config.evaluation.max_new_tokens else "rollout"
        return _prompt_limit(self, section)

    def hinted_ids(self, row: Row, encoder: PromptEncoder | None = None) -> list[int]:
        """Encodes a prompt as the teacher of `self_distill` reads it."""
        hinted = with_hint(row, self.config.teacher.hint_column, self.config.teacher.hint_template)
        self.encoder.check(hinted)
        return (encoder or self.encoder).encode(hinted)

    def check_rewards_on(self, rows: Any, *, needs_scores: bool = True) -> None:
        """Checks that the rewards can score these rows.

        They are shown the column that `PromptEncoder.with_decoded_images` adds, but no image is read.
        """
        if self.encoder.is_multimodal:
            rows = dataclasses.replace(rows, columns=(*rows.columns, "images"))
        self.reward_manager.check(rows, needs_scores=needs_scores)


@dataclasses.dataclass(frozen=True)
class Job(EvaluationJob):
    """What training needs besides weights: an `EvaluationJob`, the training data, and the user's own functions."""

    stream: PromptStream[Any]
    """The encoded training data: prompts, or else the examples or pairs of a supervised algorithm."""
    pretrain_stream: PromptStream[SFTExample] | None
    custom_estimator: CustomEstimator | None
    custom_loss: CustomLoss | None
    remote_teacher: Endpoint | None
    rows: Rows
    """The training rows as they were read, with any last reply."""

    @functools.cached_property
    def schedule(self) -> StepSchedule:
        return StepSchedule(self.config, len(self.stream.rows))

    def trainer_state(self, progress: Progress) -> TrainerState:
        """Returns what rewards are told of the run."""
        return TrainerState(progress.step, self.schedule.total_steps(progress), self.schedule.epoch(progress))

    def with_loss_needs(self, models: ModelSet) -> ModelSet:
        """Returns the models with a reference, if the user's own loss asks for one."""
        return dataclasses.replace(
            models, loss_reads_reference=bool(self.custom_loss and self.custom_loss.reads_reference)
        )

    def evaluating(self, sets: Mapping[str, Rows]) -> "Job":
        """Returns the job with these evaluation sets in place of its own."""
        eval_sets = {} if self.config.algorithm.learns_pairs else _question_sets(self, sets)
        return dataclasses.replace(self, eval_sets=eval_sets, loss_sets=self._loss_sets(sets))

    def _loss_sets(self, sets: Mapping[str, Rows]) -> dict[str, PromptBatch[SFTExample]]:
        algorithm = self.config.algorithm
        stream = self.stream
        if algorithm.learns_pairs:
            return {name: encode_all(rows, stream.encode, stream.limit) for name, rows in sets.items()}
        if not algorithm.is_supervised:
            return {}
        loss_sets = {name: _learnable(rows, stream) for name, rows in sets.items()}
        return loss_sets if any(examples.ids for examples in loss_sets.values()) else {}

    @classmethod
    def open(cls, config: Config, sets: DataSets | None = None, *, evaluates: bool = True) -> "Job":
        """Opens and checks all that `config` names, with the quickest checks first."""
        prepare_runtime()
        sets = sets or data_sets(config)
        algorithm = config.algorithm
        modules = sets.modules
        rows = sets.train
        eval_rows = sets.eval if evaluates else {}
        check_optimizer(config.optimizer)
        custom_estimator = CustomEstimator.find(algorithm.estimator, modules)
        custom_loss = CustomLoss.find(algorithm.loss, modules)
        teacher = Endpoint(config.teacher, "teacher") if config.teacher.url else None
        saved = ModelSet.open(config, Device.local(), weights=False).saved
        job = open_evaluation(config, sets, evaluates=False, readers=saved.values())
        for section, other in saved.items():
            if section != "model":
                with error_prefix(f"{section}.path"):
                    check_vocabulary(other, job.encoder)
                    _check_image_processor(other, saved["model"], config)
        if algorithm.trains_reward_model:
            warn_without_classifier(saved["model"])
        stream = _training_stream(job, rows, saved["model"])
        pretrain_stream = _pretraining_stream(job)
        if teacher and media_items_of(stream.length_sample.ids):
            raise ConfigError(TEACHER_IS_BLIND)
        evaluation_fields = {field.name: getattr(job, field.name) for field in dataclasses.fields(job)}
        opened = cls(
            **evaluation_fields,
            stream=stream,
            pretrain_stream=pretrain_stream,
            custom_estimator=custom_estimator,
            custom_loss=custom_loss,
            remote_teacher=teacher,
            rows=rows,
        )
        return opened.evaluating(eval_rows)


def data_sets(config: Config) -> DataSets:
    return DataSets(config.data, config.run.seed, vision=config.vision, reads_pairs=config.algorithm.learns_pairs)


def open_evaluation(
    config: Config, sets: DataSets, *, evaluates: bool = True, readers: Iterable[SavedModel] = ()
) -> EvaluationJob:
    """Opens and checks the part of a job that evaluation needs.

    `readers` are other models that read the policy's tokens, such as a critic.
    """
    prepare_runtime()
    mesh = make_mesh(config.mesh)
    data = config.data
    rollout = config.rollout
    eval_rows = sets.eval if evaluates else {}
    model = open_model(config, weights=False)
    check_stop_ids(rollout.stop_ids, model.spec.vocab_size, "rollout.stop_ids")
    positions = min(map(PositionLimit.of, (model, *readers)))
    with error_prefix("model.path"):
        encoder = PromptEncoder(
            model,
            data.chat_template,
            template_kwargs=data.chat_template_kwargs,
            vision=config.vision,
            limit=positions.room_beside(rollout.max_new_tokens, data.max_prompt_tokens),
            date=data.date,
        )
    environments = _open_environments(config, encoder, sets.modules, positions)
    reward_manager = open_reward_manager(_with_factory_reward(config, environments), encoder, mesh, sets.modules)
    job = EvaluationJob(
        config=config,
        mesh=mesh,
        device=Device.local(),
        reward_manager=reward_manager,
        encoder=encoder,
        eval_sets={},
        loss_sets={},
        environments=environments,
        modules=sets.modules,
        positions=positions,
    )
    return dataclasses.replace(job, eval_sets=_question_sets(job, eval_rows))


def _question_sets(job: EvaluationJob, sets: Mapping[str, Rows]) -> dict[str, PromptBatch[list[int]]]:
    return {name: job.eval_set(as_questions(rows, job.config, job.encoder)) for name, rows in sets.items()}


def _learnable(rows: Rows, stream: PromptStream[Any]) -> PromptBatch[SFTExample]:
    """Encodes the rows that SFT could learn, and counts the others, which an evaluation may still answer."""

    def encode(row: Row) -> SFTExample | None:
        try:
            return stream.encode(row)
        except DataError:
            return None

    try:
        return encode_all(rows, encode, stream.limit)
    except DataError:
        return PromptBatch([], [], dropped=0, skipped=len(rows), left_out=rows)


def as_questions(rows: Rows, config: Config, encoder: PromptEncoder) -> Rows:
    """Takes out a conversation's last reply. Under `sft`, and for a memory, `completion` may also be the answer."""
    if config.algorithm.is_supervised or config.memory.is_on:
        return rows.map(_sft_encoder(config, encoder).question)
    return rows.map(functools.partial(without_reply, answer_column=config.data.answer_column))


def _open_environments(
    config: Config, encoder: PromptEncoder, modules: dict[str, ModuleType], positions: PositionLimit
) -> EpisodeFactory | None:
    settings = config.environment
    for key, source in (config.data.sources("train") | config.data.sources("eval")).items():
        if source.path.startswith(PROBLEMS) and not settings.has_instances:
            raise ConfigError(f"{key} is {source.path}, but there is no environment to make those problems.")
    limit = config.rollout.max_new_tokens
    if settings.is_on and limit < positions.tokens < settings.max_context_tokens:
        logger.warning("Episodes end within %s, which is less than environment.max_context_tokens.", positions)
        settings = settings.model_copy(update={"max_context_tokens": int(positions.tokens)})
    if settings.agent:
        for package in ("openai", "starlette", "uvicorn"):
            require_package(package, "agents", "environment.agent")
        from jaxrl.serving.agents.factory import AgentFactory

        return AgentFactory(settings, encoder, modules, config.rollout, config.model.path)
    environments = EnvFactory(settings, encoder, modules, limit) if settings.is_on else None
    needs_score = any(reward.name == "environment" for reward in config.rewards)
    if needs_score and not (environments and environments.has_score):
        raise ConfigError(
            "rewards has environment, the default with an environment.name, but no such class has a method score "
            "(or, for environment.factory, get_reward). Add one, or name another reward."
        )
    return environments


def _with_factory_reward(config: Config, environments: EpisodeFactory | None) -> Config:
    """Adds an `environment.factory`'s `get_reward` to the rewards, as TRL does, unless they list it."""
    is_listed = any(reward.name == "environment" for reward in config.rewards)
    if is_listed or not (config.environment.factory and environments and environments.has_score):
        return config
    return config.model_copy(update={"rewards": (*config.rewards, RewardConfig(name="environment"))})


def _training_stream(job: EvaluationJob, rows: Rows, model: SavedModel) -> PromptStream[Any]:
    config = job.config
    encoder = job.encoder
    algorithm = job.config.algorithm
    sample = sample_evenly(rows)
    for row in sample:
        encoder.check(row)
    options: dict[str, Any] = {"seed": config.run.seed}
    if encoder.is_multimodal:  # Ids with images hold the means to read them, which cannot be sent to another host.
        options |= {"length_sample": _LENGTH_SAMPLE_OF_IMAGES, "shares_encoding": False}
    if not algorithm.is_supervised:
        rows = as_questions(rows, config, encoder)
        job.check_rewards_on(sample_evenly(rows), needs_scores=algorithm.uses_scores)
        limit = _prompt_limit(job, "rollout")
        if config.environment.has_instances:
            options["length_sample"] = _LENGTH_SAMPLE_OF_OPENINGS
        encode = _hinted_encoding(job, limit) if algorithm.teaches_itself else _prompt_encoding(job, limit)
        return PromptStream(rows, encode, limit, **options)
    limit = _within_context(job, TokenLimit(config.longest_row, "data.max_prompt_tokens plus rollout.max_new_tokens"))
    if algorithm.learns_pairs:
        pair_encoder = open_pair_encoder(config, encoder.within(limit.tokens), model)
        check_pairs(sample, pair_encoder)
        return PromptStream(rows, _with_row_check(encoder, pair_encoder, config), limit, **options)
    sft_encoder = _sft_encoder(config, encoder.within(limit.tokens))
    for row in sample:
        sft_encoder.reply(row)
    return PromptStream(rows, _with_row_check(encoder, sft_encoder, config), limit, **options)


def _prompt_limit(job: EvaluationJob, section: str) -> TokenLimit:
    """Returns the most tokens of a prompt, leaving room for as many new tokens as the config's `section` allows."""
    new_tokens = getattr(job.config, section).max_new_tokens
    return _within_context(job, TokenLimit(job.config.data.max_prompt_tokens), new_tokens, f"{section}.max_new_tokens")


def _within_context(job: EvaluationJob, limit: TokenLimit, new_tokens: int = 0, key: str = "") -> TokenLimit:
    """Lowers `limit`, with a warning, until a row and `new_tokens` fit the models' context length."""
    narrowed = job.positions.narrowed(limit, new_tokens, key)
    if narrowed != limit:
        logger.warning("Rows of more than %d tokens are dropped, to stay within %s.", narrowed.tokens, narrowed.keys)
    return narrowed


def _prompt_encoding(job: EvaluationJob, limit: TokenLimit) -> Callable[[Row], Any]:
    return _with_row_check(job.encoder, (job.environments or job.encoder.within(limit.tokens)).encode, job.config)


def _hinted_encoding(job: EvaluationJob, limit: TokenLimit) -> Callable[[Row], Any]:
    """Encodes the student's prompts, but has a row dropped if the teacher's is too long."""
    encoder = job.encoder.within(limit.tokens)

    def encode(row: Row) -> list[int]:
        hinted = job.hinted_ids(row, encoder)
        return hinted if len(hinted) > limit.tokens else encoder.encode(row)

    return _with_row_check(job.encoder, encode, job.config)


def _with_row_check(encoder: PromptEncoder, encode: Callable[[Row], Any], config: Config) -> Callable[[Row], Any]:
    """Wraps `encode` to check each row as it is used, since of a large source only a sample is checked at the start.

    For a row that is too long it returns a stand-in of that length, and for one that is skipped as unreadable None.
    """

    def check_and_encode(row: Row) -> Any:
        encoder.check(row)
        try:
            return encode(row)
        except TooLongError as error:
            return range(error.tokens)
        except UnreadableError:
            if config.vision.skip_unreadable:
                return None
            raise

    return check_and_encode


def _sft_encoder(config: Config, encoder: PromptEncoder) -> SFTEncoder:
    all_tokens = config.algorithm.sft_tokens == "all"
    return SFTEncoder(encoder, config.data.answer_column, all_tokens, config.rollout.stop_ids)


def _pretraining_stream(job: EvaluationJob) -> PromptStream[SFTExample] | None:
    config = job.config
    encoder = job.encoder
    pretrain = config.pretrain
    if not pretrain.data:
        return None
    rows = read_rows(pretrain.source, "pretrain.data", DataConfig(prompt_column=pretrain.column), "pretrain.column")
    limit = job.positions.narrowed(TokenLimit(pretrain.max_tokens or config.longest_row))
    encode = functools.partial(document, encoder=encoder, max_tokens=limit.tokens)
    return PromptStream(rows, encode, limit, seed=config.run.seed)


def check_vocabulary(other: SavedModel, encoder: PromptEncoder) -> None:
    """Checks that another model can read the policy's token ids.

    Models of one family may pad their embedding tables differently, so it is the tokens that are compared.
    """
    # A tokenizer may have tokens that its model lacks, as that of Gemma 3's text models has for images.
    ours = {token: id_ for token, id_ in encoder.vocabulary.items() if id_ < encoder.vocab_size}
    theirs = PromptEncoder(other, chat_template=False).vocabulary if other.has_tokenizer else ours
    lacking = [token for token, id_ in ours.items() if theirs.get(token) != id_ or id_ >= other.spec.vocab_size]
    if lacking:
        raise ModelError(
            f"{other.origin} has another vocabulary than the policy, whose token ids it has to read: "
            f"they differ in {len(lacking):,} tokens, such as {min(lacking)!r}."
        )


def _check_image_processor(other: SavedModel, policy: SavedModel, config: Config) -> None:
    if not policy.spec.vision or config.vision.image_columns == ():
        return
    if (
        not other.spec.vision
        or ImageProcessor.open(other, "image").outcome != ImageProcessor.open(policy, "image").outcome
    ):
        raise ModelError(
            f"{other.origin} has to read the policy's tokens, but does not cut images into the same ones. "
            "Use a model of the policy's family or, if the data has no images, set vision.image_columns: []."
        )
