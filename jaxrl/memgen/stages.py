"""Turns a config with `memory.stages` into an ordinary config for each stage."""

import dataclasses
from typing import Any

from jaxrl.config.checks import changed_keys, check_for_training
from jaxrl.config.loading import validated
from jaxrl.config.memory import StageName
from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError, error_prefix, suggest
from jaxrl.memgen.model import SubmodelName
from jaxrl.memgen.saved import SavedMemory

# What a stage may set. The rest says what the model is and what it is evaluated on, which is the same throughout.
_STAGE_KEYS = (
    *("rewards", "scoring", "rollout", "algorithm", "shaping", "optimizer", "update", "trajectories", "environment"),
    *("data.max_rows", "data.max_prompt_tokens", "memory.mode", "memory.probability"),
    *("run.steps", "run.save_every", "run.keep_checkpoints", "run.eval_every", "run.log_every", "run.profile_step"),
)
# Prefixes of the keys that cannot apply to a frozen reasoner.
_UNSUPPORTED_PREFIXES = (
    *("lora.", "model.freeze", "vision.train", "draft.", "critic.", "teacher.", "pretrain."),
    *("rollout.quantization", "rollout.routing_replay", "algorithm.balance_coef", "shaping.dense_rewards"),
    "rollout.max_staleness",
)
_WHOLE_MODEL_KEYS = ("run.keep_best", "run.export_every", "run.init_from")
_KEYS_UNUSED_BY_STAGE = {
    "weaver_sft": ("rewards", "scoring", "environment"),
    "weaver_grpo": (),
    "trigger_grpo": ("memory.mode", "memory.probability"),
}
_TOKEN_SAMPLING_KEYS = (
    "trajectories.save",
    "rollout.top_k",
    "rollout.top_p",
    "rollout.min_p",
    "rollout.first_token_temperature",
)
_STAGE_THAT_USES = {"memory.sparsity": "trigger_grpo", "memory.dropout": "weaver_sft", "memory.turns": "weaver_sft"}


@dataclasses.dataclass(frozen=True)
class TrainingStage:
    """One stage of a memory's training, with its whole config."""

    name: StageName
    config: Config

    @property
    def trains(self) -> SubmodelName:
        return "trigger" if self.name == "trigger_grpo" else "weaver"


def check_stages(config: Config, start: SavedMemory | None) -> None:
    """Refuses settings that the chosen stages have no use for. `start` is the memory that `model.path` named."""
    names = list(config.memory.stages)
    changed = changed_keys(config)
    for key, name in _STAGE_THAT_USES.items():
        if key in changed and name not in names:
            raise ConfigError(f"{key} cannot apply: it needs the stage {name}.")
    if names == ["weaver_sft"]:
        preset = [] if config.algorithm.name in ("grpo", "sft") else ["algorithm.name"]
        for key in (*preset, *changed):
            if key.startswith(("algorithm.", "shaping.", "trajectories.")):
                raise ConfigError(f"{key} cannot apply: the job's is for the stages weaver_grpo and trigger_grpo.")
    has_trigger = bool(start and start.has("trigger"))
    if config.memory.trigger and not (has_trigger or "trigger_grpo" in names):
        raise ConfigError("memory.trigger cannot apply: it needs the stage trigger_grpo.")
    if names == ["trigger_grpo"] and not start:
        raise ConfigError("trigger_grpo needs a trained weaver. Add a weaver's stage, or give a memory as model.path.")
    if "trigger_grpo" in names and not (config.memory.max_insertions or config.memory.gate_prompt):
        raise ConfigError("trigger_grpo has nothing to decide. Raise memory.max_insertions, or set memory.gate_prompt.")
    if "trigger_grpo" in names and config.memory.mode not in (None, "learned") and not start:
        raise ConfigError("memory.mode would replace the trigger that is trained. Set it under the weaver's stages.")


def stages_of(config: Config, start: SavedMemory | None) -> list[TrainingStage]:
    """Returns the stages in order, each with a checked config of its own."""
    check_stages(config, start)
    has_trigger = bool(start and start.has("trigger"))
    stages = []
    for name in config.memory.stages:
        with error_prefix(f"memory.stages.{name}", ConfigError):
            stage = TrainingStage(name, _stage_config(config, name, has_trigger))
            _check(stage)
        stages.append(stage)
    return stages


def _stage_config(config: Config, name: StageName, has_trigger: bool) -> Config:
    """Returns the job's config with a stage's overrides.

    A stage's `algorithm`, `shaping` and `rewards` replace the job's. Its other sections change single keys.
    """
    overrides = config.memory.stages[name]
    _check_overrides(overrides, name)
    sections: dict[str, Any] = config.model_dump(exclude_unset=True)
    # The rewards may be a default that follows from the environment.
    sections["rewards"] = config.model_dump()["rewards"]
    # Defaults that follow from other keys have to follow from the stage's, though a saved config spells them out.
    minimal: dict[str, dict[str, Any]] = {"shaping": {}, "optimizer": {"name": config.optimizer.name}}
    defaults = validated(sections | minimal).model_dump(include=set(minimal))
    for section, section_defaults in defaults.items():
        changed = {key: value for key, value in getattr(config, section) if value != section_defaults[key]}
        sections[section] = minimal[section] | changed
    unused_by_stage = {"weaver_sft": {"algorithm", "shaping", "trajectories"}, "trigger_grpo": {"trajectories"}}
    replaced = overrides.keys() & {"algorithm", "shaping"}
    for section in unused_by_stage.get(name, set()) | replaced:
        sections.pop(section, None)
    if name == "weaver_sft":
        sampling = (
            "group_size",
            "temperature",
            "top_k",
            "top_p",
            "min_p",
            "mask_replay",
            "mask_replay_width",
            "first_token_temperature",
        )
        sections["rollout"] = {key: value for key, value in sections.get("rollout", {}).items() if key not in sampling}
        sections["algorithm"] = {"name": "sft"}
    if "rewards" in overrides:
        sections.pop("scoring", None)
    # How the test data is scored is the job's business.
    sections["evaluation"] = {}
    for section, values in overrides.items():
        if isinstance(values, dict) and section != "rewards":
            sections[section] = sections.get(section, {}) | values
        else:
            sections[section] = values
    # Each stage is compared with its own checkpoints, so that a later one can be changed or added.
    sections["memory"]["stages"] = [name]
    for key, stage_name in _STAGE_THAT_USES.items():
        if stage_name != name:
            sections["memory"].pop(key.removeprefix("memory."), None)
    if name != "trigger_grpo" and not has_trigger:
        sections["memory"].pop("trigger", None)
    return validated(sections)


def _check_overrides(overrides: dict[str, Any], name: StageName) -> None:
    for section, values in overrides.items():
        if isinstance(values, dict) and section not in _STAGE_KEYS:
            keys = [f"{section}.{key}" for key in values]
        else:
            keys = [section]
        for key in keys:
            if key not in _STAGE_KEYS:
                raise ConfigError(f"{key} is not a stage's to set. {suggest(key, _STAGE_KEYS)}")
        for key in keys:
            if key in _KEYS_UNUSED_BY_STAGE[name]:
                raise ConfigError(f"{key} cannot apply to this stage. Remove it.")


def _check(stage: TrainingStage) -> None:
    config = stage.config
    algorithm = stage.config.algorithm
    if algorithm.is_supervised != (stage.name == "weaver_sft"):
        raise ConfigError(f"algorithm.name is {algorithm.name}, which is not for this stage.")
    if algorithm.has_critic or algorithm.has_teacher or algorithm.sft_tokens == "all":
        raise ConfigError("a memory is trained without a critic or a teacher, and on replies alone. Change algorithm.")
    if algorithm.estimator == "gdpo" and stage.trains == "trigger" and config.memory.sparsity:
        raise ConfigError("memory.sparsity lowers the sum of the rewards, which gdpo does not read. Change algorithm.")
    changed = changed_keys(config)
    for key in changed:
        if key.startswith(_UNSUPPORTED_PREFIXES):
            raise ConfigError(f"{key} cannot apply to a memory, whose reasoner is frozen and sampled as it is.")
    for key in changed:
        if key in _TOKEN_SAMPLING_KEYS and stage.trains == "trigger":
            raise ConfigError(f"its tokens are greedy, so {key} cannot apply. Set it under the stage weaver_grpo.")
    for key in changed:
        if key in _WHOLE_MODEL_KEYS:
            raise ConfigError(
                f"{key} cannot apply: a stage keeps its best by validation, and model.path may be a memory."
            )
    if not config.run.keep_checkpoints:
        raise ConfigError("run.keep_checkpoints is 0, but a stage's result is one of its checkpoints. Raise it.")
    if config.memory.mode == "never" and (config.memory.gate_prompt or not config.memory.prompt_latents):
        raise ConfigError("memory.mode is never, so no latent is ever inserted, and there is nothing to train.")
    check_for_training(config)
