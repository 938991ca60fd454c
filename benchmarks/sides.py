"""Each trainer on a workload. Every function here runs in a process of its own, so that its peak memory is its own."""

import contextlib
import dataclasses
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.workloads import GROUP_SIZE, KL_COEF, Workload, noise, peak_host_bytes


@dataclasses.dataclass(frozen=True)
class Timing:
    """Lists have an entry for each step."""

    name: str
    dtype: str
    """The type that products are computed in."""
    step_seconds: list[float]
    sampling_seconds: list[float]
    lengths: list[list[int]]
    to_first_step: float
    """From the start of the process's work to the end of its first step: imports, loading and compiling included."""
    peak_bytes: int


def run_jaxrl(workload: Workload, folder: Path, steps: int, overrides: Sequence[str]) -> Timing:
    """The whole of `python -m jaxrl.train`. Its compilation cache starts empty, and is kept between runs."""
    start = time.time()
    import jax

    from jaxrl import run_training
    from jaxrl.config.loading import load_config

    jax.config.update("jax_compilation_cache_dir", str(folder / "xla"))
    with tempfile.TemporaryDirectory(dir=folder) as run, contextlib.redirect_stdout(sys.stderr):
        settings = {
            "model": {"path": str(folder / "model")},
            "data": {"train": str(folder / "prompts.jsonl")},
            "rewards": ["benchmarks.sides:recorded_noise"],
            **workload.settings,
            # TRL trains the tower.
            "vision": {"train": bool(workload.image_side)},
            "run": {"dir": run, "steps": steps, "keep_checkpoints": 0},
        }
        run_training(
            load_config(None, [*(f"{key}={json.dumps(value)}" for key, value in settings.items()), *overrides])
        )
        metrics, extras = (_read_lines(Path(run) / name) for name in ("metrics.jsonl", "extras.jsonl"))
        dtype = load_config(Path(run) / "config.yaml").model.dtype
    return Timing(
        name=f"jaxrl ({dtype})",
        dtype=dtype,
        step_seconds=[line["time/step"] for line in metrics],
        sampling_seconds=[line["time/rollout"] for line in metrics],
        lengths=[line["length"] for line in extras],
        to_first_step=extras[0]["scored_at"][0] + metrics[0]["time/update"] - start,
        peak_bytes=(jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or peak_host_bytes(),
    )


def recorded_noise(completion_ids: list[list[int]], log_extra: Any) -> list[float]:
    log_extra("length", [len(ids) for ids in completion_ids])
    log_extra("scored_at", [time.time()])
    return noise(completion_ids)


def _read_lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def run_trl(workload: Workload, folder: Path, steps: int, engine: str, dtype: str, micro_batch: int) -> Timing:
    """TRL's `GRPOTrainer` without vLLM. `engine` is "generate" or transformers' "continuous" batching.

    In bfloat16, TRL's default, weights that are stored in float32 are multiplied under autocast.
    """
    start = time.perf_counter()
    import torch
    import trl
    from datasets import Dataset, Image
    from transformers import AutoProcessor, TrainerCallback

    on_gpu = torch.cuda.is_available()
    begins = []
    ends = []
    sampling = []
    lengths = []

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            begins.append(now())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(now())

    class TimedTrainer(trl.GRPOTrainer):
        def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
            begin = now()
            output = super()._generate_single_turn(*args, **kwargs)
            sampling.append(now() - begin)
            lengths.append([len(ids) for ids in output[0]])
            return output

    config = trl.GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=steps,
        num_generations=GROUP_SIZE,
        beta=KL_COEF,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts * GROUP_SIZE // micro_batch,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"eos_token_id": workload.stop_ids},
        bf16=dtype == "bfloat16",
        use_cpu=not on_gpu,
        gradient_checkpointing=False,
        use_transformers_continuous_batching=engine == "continuous",
        model_init_kwargs={"dtype": workload.dtype},
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    rows = Dataset.from_list(_read_lines(folder / "prompts.jsonl"))
    with contextlib.redirect_stdout(sys.stderr):
        TimedTrainer(
            str(folder / "model"),
            reward_funcs=noise,
            args=config,
            train_dataset=rows.cast_column("image", Image()) if workload.image_side else rows,
            processing_class=AutoProcessor.from_pretrained(folder / "model"),
            callbacks=[Clock()],
        ).train()
    return Timing(
        name=f"TRL {trl.__version__} ({engine}, {dtype})",
        dtype=dtype,
        step_seconds=[end - begin for begin, end in zip(begins, ends, strict=True)],
        sampling_seconds=sampling,
        lengths=lengths,
        to_first_step=ends[0] - start,
        peak_bytes=torch.cuda.max_memory_allocated() if on_gpu else peak_host_bytes(),
    )
