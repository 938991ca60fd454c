"""Each trainer's whole job, from its imports to a saved Hugging Face model. Each needs a process of its own."""

import contextlib
import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.learning.task import ADAM_BETAS, MAX_NEW_TOKENS, MODEL, Recipe, names_the_topic, read_rows


@dataclasses.dataclass
class Curve:
    """Times are from the start of the job."""

    step_ends: list[float] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    """Each step's mean reward or, in DPO, its share of pairs ranked right."""
    seconds: float = 0.0


def native_dtype() -> str:
    """Returns bfloat16 if the device has instructions for it. Emulating it would slow either trainer."""
    from jaxrl.sharding.devices import Device

    return Device.local().compute_type("auto")


def train_jaxrl(recipe: Recipe, seed: int, dtype: str, folder: Path) -> Curve:
    """Leaves the model in `folder/hf`. The compilation cache starts empty, as in a user's first run."""
    start = time.perf_counter()
    import jax

    import jaxrl

    jax.config.update("jax_compilation_cache_dir", str(folder / "xla"))
    curve = Curve()
    is_dpo = recipe.algorithm == "dpo"

    def record(metrics: dict[str, float]) -> None:
        curve.step_ends.append(time.perf_counter() - start)
        curve.rewards.append(metrics["pairs/accuracy" if is_dpo else "reward/mean"])

    rows = folder / "train.jsonl"
    rows.write_text("\n".join(map(json.dumps, read_rows("train", recipe.algorithm))))
    sections: dict[str, Any] = {
        "rollout": {"prompts": recipe.prompts, "max_new_tokens": MAX_NEW_TOKENS},
        "algorithm": {"name": recipe.algorithm},
    }
    if not is_dpo:
        sections["rewards"] = f"{names_the_topic.__module__}:{names_the_topic.__name__}"
        sections["rollout"]["group_size"] = recipe.group_size
    config = jaxrl.load_config(
        **sections,
        model={"path": MODEL, "dtype": dtype},
        data={"train": str(rows)},
        optimizer={
            "learning_rate": recipe.learning_rate,
            "schedule": "linear",
            "warmup_steps": recipe.warmup_steps,
            "betas": ADAM_BETAS,
        },
        run={"dir": str(folder / "run"), "steps": recipe.steps, "seed": seed, "keep_checkpoints": 0},
    )
    with contextlib.redirect_stdout(sys.stderr):
        result = jaxrl.run_training(config, callbacks=record)
    result.rename(folder / "hf")
    curve.seconds = time.perf_counter() - start
    return curve


def train_trl(recipe: Recipe, seed: int, dtype: str, folder: Path, micro_batch: int) -> Curve:
    """Leaves the model in `folder/hf`. In bfloat16, float32 weights are multiplied under autocast, as in jaxrl."""
    start = time.perf_counter()
    import torch
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    curve = Curve()
    is_dpo = recipe.algorithm == "dpo"
    reward_key = "rewards/accuracies" if is_dpo else "reward"

    class Recorder(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if reward_key in logs:
                curve.step_ends.append(time.perf_counter() - start)
                curve.rewards.append(logs[reward_key])

    rows_per_step = recipe.prompts * recipe.group_size
    rows_per_pass = min(micro_batch // 2 if is_dpo else micro_batch, rows_per_step)
    if rows_per_step % rows_per_pass:
        raise ValueError(f"--trl-micro-batch has to divide a step's sequences, and {micro_batch} does not.")
    shared = {
        "output_dir": str(folder / "run"),
        "seed": seed,
        "max_steps": recipe.steps,
        "per_device_train_batch_size": rows_per_pass,
        "gradient_accumulation_steps": rows_per_step // rows_per_pass,
        "learning_rate": recipe.learning_rate,
        "lr_scheduler_type": "linear",
        "warmup_steps": recipe.warmup_steps,
        "adam_beta1": ADAM_BETAS[0],
        "adam_beta2": ADAM_BETAS[1],
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": dtype == "bfloat16",
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    rows = Dataset.from_list(read_rows("train", recipe.algorithm))
    with contextlib.redirect_stdout(sys.stderr):
        if is_dpo:
            trainer = trl.DPOTrainer(MODEL, args=trl.DPOConfig(**shared), train_dataset=rows)
        else:
            config = trl.GRPOConfig(**shared, num_generations=recipe.group_size, max_completion_length=MAX_NEW_TOKENS)
            trainer = trl.GRPOTrainer(MODEL, reward_funcs=names_the_topic, args=config, train_dataset=rows)
        trainer.add_callback(Recorder())
        trainer.train()
        trainer.save_model(str(folder / "hf"))
    curve.seconds = time.perf_counter() - start
    return curve
