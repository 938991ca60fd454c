"""Evaluates a memory, in a run or from its folder, and writes MemGen's file of answers."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.config.sections import Config
from jaxrl.data.rows import as_messages, text_of
from jaxrl.evaluation.evaluator import evaluate_policy, evaluate_saved, write_conversations
from jaxrl.evaluation.results import EvalResult
from jaxrl.job.job import EvaluationJob
from jaxrl.job.storage import RunStorage
from jaxrl.memgen.model_set import MemoryModelSet
from jaxrl.memgen.saved import SavedMemory
from jaxrl.models.decoder import Decoder, Params, parameter_shapes
from jaxrl.models.trainable import by_path, from_paths
from jaxrl.reporting.estimates import with_failures
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.training.loop import TrainLoop
from jaxrl.weights import folders
from jaxrl.workers.policy import Policy


def evaluate_reasoner(job: EvaluationJob, loop: TrainLoop) -> EvalResult:
    """Evaluates the reasoner alone, without its memory."""
    memory_policy = loop.models.policy
    model = memory_policy.model
    reasoner = Decoder(model.spec, model.dtype, replicates_tower=model.replicates_tower)
    params = {name: loop.state.policy.frozen[name] for name in parameter_shapes(model.spec)}
    policy = Policy(InferenceModel(reasoner), memory_policy.sampling, memory_policy.kernel)
    trainer_state = loop.job.trainer_state(loop.state.progress)
    reserved_bytes = sum(loop.plan.always.values())
    return evaluate_policy(job, policy, params, trainer_state, reserved_bytes)


def evaluate_memory(job: EvaluationJob, loop: TrainLoop, saved: SavedMemory | None = None) -> EvalResult:
    """Evaluates the loop's weights, or those that it `saved` earlier in its stage."""
    weights = loop.result
    if saved:
        stored = {
            path: jax.device_put(saved.tensors[path].astype(leaf.dtype), leaf.sharding)
            for path, leaf in by_path(weights.trained).items()
        }
        weights = weights._replace(trained=from_paths(stored))
    return loop.evaluate(job, weights)


def evaluate_saved_memory(config: Config, saved: SavedMemory, output: Path | None) -> EvalResult:
    def load(job: EvaluationJob) -> tuple[Policy, Params]:
        models = MemoryModelSet.of(job.config, job.device, job.encoder, saved)
        return models.policy, models.read_policy(job.mesh, np.random.default_rng(0)).whole

    output = output or RunStorage(config.run.dir).local / "evaluate"
    return evaluate_saved(saved.applied_to(config), output, saved.origin, load, write_answers)


def write_answers(evaluation: EvalResult, folder: Path) -> None:
    """Writes `conversations.txt` for episodes, and otherwise `answer.json`, in which a dropped prompt scores 0."""
    answers = evaluation.greedy
    lines = list[dict[str, Any]]()
    assert answers.turns is not None
    scores = with_failures(evaluation.greedy_grades.score)
    for row, text, score, turns in zip(evaluation.rows, answers.texts, scores, answers.turns, strict=False):
        insertions = sum(int(turn.choices["insertions"].sum()) for turn in turns)
        lines.append(
            {
                "prompt": "\n\n".join(map(text_of, as_messages(row.prompt))),
                "solution": row.columns.get(evaluation.answer_column),
                "completion": text,
                "metrics": {"accuracy": float(score), "insertions": insertions},
            }
        )
    for prompts in evaluation.sets.values():
        for dropped in prompts.too_long:
            error = f"{dropped.place} has {dropped.tokens} tokens, more than data.max_prompt_tokens."
            lines.append({"error": error, "metrics": {"accuracy": 0.0, "insertions": 0}})
    mean_insertions = float(np.mean([line["metrics"]["insertions"] for line in lines]))
    lines.append({"summary_metrics": {"accuracy": float(scores.mean()), "insertions": mean_insertions}})
    with folders.writing(folder):
        folder.mkdir(exist_ok=True)
        if not write_conversations(evaluation, folder):
            text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
            (folder / "answer.json").write_text(text, encoding="utf-8", errors="backslashreplace")
