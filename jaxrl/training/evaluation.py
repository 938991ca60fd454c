"""Greedy evaluation. It changes no training state."""

import dataclasses

import jax
import numpy as np

from jaxrl.config.sections import Config
from jaxrl.data.prompts import Prompts, encode_all
from jaxrl.models.decoder import Params
from jaxrl.reporting import console
from jaxrl.rewards.scorer import TrainerState, mean_score
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.sampler import sample
from jaxrl.rollout.sampling import Sampling
from jaxrl.rollout.sizes import choose_sizes, sampler_weight_bytes, width_class
from jaxrl.training.job import Job, naming_model_key, open_model
from jaxrl.training.policy import Policy


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    prompts: Prompts
    completions: list[str]
    scores: np.ndarray

    def show(self, title: str, answer_column: str, samples: int = 4) -> None:
        dropped = f", {self.prompts.dropped} more dropped as too long" if self.prompts.dropped else ""
        console.say(f"{title}: accuracy {self.metrics['eval/accuracy']:.3f} on {len(self.scores)} prompts{dropped}")
        table = []
        for index in range(min(samples, len(self.scores))):
            row = self.prompts.rows[index]
            prompt = row.prompt if isinstance(row.prompt, str) else row.prompt[-1].get("content") or ""
            cells = prompt, self.completions[index], str(row.columns.get(answer_column, "")), f"{self.scores[index]:g}"
            table.append([console.excerpt(cell) for cell in cells])
        if table:
            console.show_table(["prompt", "completion", "answer", "score"], table)


def evaluate_greedily(
    job: Job, policy: Policy, params: Params, prompts: Prompts, state: TrainerState, reserved: int
) -> Evaluation:
    """`params` are the sampler's copy, and `reserved` is the memory in use on each device, that copy included."""
    given = job.config.rollout
    rollout_config = RolloutConfig(
        prompts=len(prompts.ids),
        group_size=1,
        **given.model_dump(include={"max_new_tokens", "ignore_eos", "slots", "cache_tokens"}),
    )
    width = width_class(prompts.longest, usual=prompts.longest)
    sizes = choose_sizes(policy.model, rollout_config, width, job.mesh, job.device, reserved)
    step = dataclasses.replace(policy, sampling=Sampling(temperature=0)).decode_step
    rollout = sample(step, sizes, job.mesh, params, prompts.ids, key=jax.random.key(0), stop_ids=job.stop_ids)
    texts = job.encoder.decode(rollout.completions)
    scores = job.scorer(prompts.rows, texts, rollout.completions, state)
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
    job = Job.open(config, training=False)
    prompts = encode_all(job.eval_rows, job.encoder, config.data.max_prompt_tokens)
    model = open_model(config)
    policy = job.policy(model)
    with naming_model_key():
        params = model.read(job.mesh, policy.model.dtype, for_sampling=True)
    return evaluate_greedily(job, policy, params, prompts, TrainerState(), sampler_weight_bytes(policy.model, job.mesh))
