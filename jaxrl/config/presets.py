"""Defines each algorithm as a preset: the defaults that it changes from GRPO's."""

import math
from typing import Any, Literal

Preset = Literal[
    "grpo",
    "dapo",
    "dr_grpo",
    "gspo",
    "cispo",
    "cpgd",
    "dppo",
    "sapo",
    "gdpo",
    "rloo",
    "reinforce_pp",
    "ppo",
    "distill",
    "top_k_distill",
    "self_distill",
    "sft",
    "dpo",
    "reward_model",
]
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28},
    "dr_grpo": {"estimator": "dr_grpo", "aggregation": "seq-mean-token-sum-norm"},
    "gspo": {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "seq-mean-token-mean"},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    "cpgd": {"estimator": "cpgd", "loss": "cpg"},
    "dppo": {"loss": "dppo_tv"},
    "sapo": {"loss": "sapo"},
    "gdpo": {"estimator": "gdpo", "group_eps": 1e-4},
    "rloo": {"estimator": "rloo", "aggregation": "seq-mean-token-mean", "kl_as": "reward"},
    "reinforce_pp": {"estimator": "reinforce++", "kl_as": "reward"},
    "ppo": {"estimator": "gae", "kl_as": "reward"},
    "distill": {"estimator": "on_policy_distillation", "kl_as": "reward"},
    "top_k_distill": {"estimator": "on_policy_distillation", "distill_top_k": 32},
    "self_distill": {"estimator": "on_policy_distillation", "kl_as": "reward"},
    "sft": {},
    "dpo": {"loss": "sigmoid", "kl_coef": 0.1},
    "reward_model": {"loss": "sigmoid"},
}
# DPPO's clips bound a divergence, and no ratio.
_CLIPS = {"dppo_tv": 0.15, "dppo_kl": 0.05}
_WHITENED = ("gae", "reinforce", "reinforce++", "reinforce_baseline", "on_policy_distillation_hybrid")


def with_algorithm_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Fills in the preset, and then the defaults that follow from other keys."""
    values = PRESETS.get(str(settings.get("name")), {}) | settings
    if values.get("estimator") == "grpo":
        values["estimator"] = "group_norm"
    clip = _CLIPS.get(str(values.get("loss")), 0.2)
    return {
        "clip_low": clip,
        "clip_high": values.get("clip_low", clip),
        "kl_estimator": "k1" if values.get("kl_as") == "reward" else "k3",
        "whiten": values.get("estimator") in _WHITENED or values.get("whiten_by_group") is True,
        "aggregation": "seq-mean-token-mean" if values.get("loss") in ("gspo", "sapo") else "token-mean",
    } | values


def optimizer_defaults(preset: str) -> dict[str, Any]:
    # A new head has everything to learn.
    return {"learning_rate": 1e-4} if preset == "reward_model" else {}


def shaping_defaults(preset: str, max_new_tokens: int, correctness: str | None) -> dict[str, Any]:
    if preset != "dapo":
        return {}
    return {"dynamic_rounds": 10, "dynamic_reward": correctness, "overlong_buffer": math.ceil(max_new_tokens / 5)}
