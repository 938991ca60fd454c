"""Greedy evaluation. It changes no training state."""

import dataclasses
import logging

import jax
import numpy as np

from jaxrl.config.sections import Config
from jaxrl.data.prompts import Prompts
from jaxrl.data.rows import text_of
from jaxrl.data.sets import DataSets
from jaxrl.errors import ConfigError
from jaxrl.models.decoder import Decoder, Params
from jaxrl.reporting import console
from jaxrl.rewards.scorer import TrainerState, mean_score
from jaxrl.rollout.sampler import sample
from jaxrl.rollout.sampling import Sampling
from jaxrl.rollout.served import Served
from jaxrl.rollout.sizes import choose_sizes, width_class
from jaxrl.sharding.rules import bytes_per_device
from jaxrl.training.job import EvaluationJob, open_evaluation
from jaxrl.training.networks import choose_kernel, naming_key, open_model
from jaxrl.training.policy import Policy
from jaxrl.weights.reading import read_model

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    prompts: Prompts[list[int]]
    completions: list[str]
    scores: np.ndarray

    def show(self, title: str, answer_column: str, samples: int = 4) -> None:
        dropped = f", {self.prompts.dropped} more dropped as too long" if self.prompts.dropped else ""
        console.say(f"{title}: accuracy {self.metrics['eval/accuracy']:.3f} on {len(self.scores)} prompts{dropped}")
        table = []
        for index in range(min(samples, len(self.scores))):
            row = self.prompts.rows[index]
            prompt = text_of(row.messages[-1])
            cells = prompt, self.completions[index], str(row.columns.get(answer_column, "")), f"{self.scores[index]:g}"
            table.append([console.excerpt(cell) for cell in cells])
        if table:
            console.show_table(["prompt", "completion", "answer", "score"], table)


def evaluate_greedily(
    job: EvaluationJob, policy: Policy, params: Params, state: TrainerState, reserved: int
) -> Evaluation:
    """`params` are the sampler's copy, and `reserved` is the memory in use on each device, that copy included."""
    sets = job.eval_sets.values()
    rows, ids = [row for one in sets for row in one.rows], [ids for one in sets for ids in one.ids]
    prompts = Prompts(rows, ids, sum(one.dropped for one in sets))
    rollout_config = job.config.rollout.model_copy(
        update={"prompts": len(prompts.ids), "group_size": 1, "temperature": 0}
    )
    width = width_class(prompts.longest, usual=prompts.longest)
    sizes = choose_sizes(policy.served, rollout_config, width, job.mesh, job.device, reserved)
    step = dataclasses.replace(policy, sampling=Sampling.of(rollout_config)).decode_step
    rollout = sample(step, sizes, job.mesh, params, prompts.ids, key=jax.random.key(0), stops=job.stops)
    texts = job.encoder.decode(rollout.completions, job.stops.ids)
    scores = job.scorer(list(map(job.encoder.shown, prompts.rows)), texts, rollout.completions, state)
    accuracy = scores.parts[job.config.eval_reward]
    metrics = {f"eval/{name}": value for name, value in scores.metrics.items()} | {
        "eval/accuracy": mean_score(accuracy),
        "eval/reward": mean_score(scores.total),
        "eval/length": float(rollout.length.mean()),
        "eval/unscored": int(np.isnan(accuracy).sum()),
        "eval/dropped": prompts.dropped,
    }
    return Evaluation(metrics, prompts, texts, accuracy)


def evaluate_saved_model(config: Config) -> Evaluation:
    if not (config.data.eval or config.data.holdout):
        raise ConfigError("data.eval is missing. Name a file of prompts, or set data.holdout.")
    if config.lora.adapter:
        logger.warning("lora.adapter is where training starts. model.path is evaluated as it is, without it.")
    job, saved = open_evaluation(config, DataSets(config.data, config.run.seed)), open_model(config)
    model = Decoder(saved.spec, job.device.compute_type(config.model.dtype))
    with naming_key("model.path"):
        params = read_model(saved, job.mesh, model.dtype, for_sampling=True)
    params.pop("draft", None)
    policy = Policy(Served(model), Sampling(), choose_kernel(config, model.dtype, saved))
    return evaluate_greedily(job, policy, params, TrainerState(), bytes_per_device(params))
