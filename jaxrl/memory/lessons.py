"""What the stages teach that the usual lessons do not: given text with insertions, and the trigger's decisions."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxrl.data.completions import Completions
from jaxrl.data.examples import Example
from jaxrl.data.packing import NO_TARGET
from jaxrl.data.turns import Turn, joined, of_objects
from jaxrl.memory.model import MemorySpec
from jaxrl.memory.networks import MemoryNetworks
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.rollout.desk import Rollout
from jaxrl.training.imitation import Replay
from jaxrl.training.passes import Passes
from jaxrl.training.plan import example_workload, make_plan
from jaxrl.training.progress import Purpose
from jaxrl.training.reinforcement import Exploration
from jaxrl.training.samples import Samples
from jaxrl.training.trainer import Trainer


def with_insertions(
    ids: list[int], memory: MemorySpec, is_delimiter: np.ndarray, rng: np.random.Generator
) -> list[int]:
    """Returns a given reply as the sampler would have fed it. A trigger is not asked: `learned` counts as `always`."""
    shape, chance = memory.shape, {"never": 0.0, "random": memory.probability}.get(memory.mode, 1.0)
    opens = not shape.gate_prompt or rng.random() < chance
    fed, block = [memory.latent_ids(0, place) for place in range(shape.prompt_latents * opens)], 1
    for id_ in ids[:-1]:
        fed.append(id_)
        if is_delimiter[id_] and block <= shape.max_insertions and rng.random() < chance:
            fed += [memory.latent_ids(block, place) for place in range(shape.inference_latents)]
            block += 1
    return fed + ids[-1:]


def demonstrated(
    examples: Sequence[Example], networks: MemoryNetworks, most_turns: int, rng: np.random.Generator
) -> Completions:
    """Each run of an example's targets is a turn, whose context is the tokens before it, without their latents."""
    turns = []
    for example in examples:
        spans = np.flatnonzero(np.diff([False, *example.is_target, False])).reshape(-1, 2)
        turns.append(list[Turn]())
        for start, end in spans[np.sort(rng.permutation(len(spans))[:most_turns])]:
            fed = with_insertions(ids := example.rest[start:end], networks.model.memory, networks.is_delimiter, rng)
            turns[-1].append(Turn([*example.context, *example.rest[:start]], ids, fed=fed))
    tokens, length = joined([[turn.ids for turn in own] for own in turns], np.int32)
    return Completions([example.context for example in examples], tokens, length, turns=of_objects(turns))


def decisions_of(rollout: Rollout) -> Rollout:
    """Returns the rollout as the trigger reads it: tokens without latents, and its decisions as the actions."""
    assert rollout.turns is not None

    def own(turn: Turn) -> Turn:
        targets = np.where(turn.choices["decisions"], turn.choices["insertions"], NO_TARGET)
        return turn._replace(fed=None, targets=targets.tolist())

    def asked(name: str, dtype: type) -> tuple[np.ndarray, np.ndarray]:
        parts = [[turn.choices[name][turn.choices["decisions"]] for turn in episode] for episode in turns]
        return joined(parts, dtype, rollout.tokens.shape[1])

    turns = of_objects([list(map(own, episode)) for episode in rollout.turns])
    (tokens, length), (log_probs, _), (entropy, _) = map(
        asked, ("insertions", "log_probs", "entropy"), (np.int32, np.float32, np.float32)
    )
    return dataclasses.replace(rollout, tokens=tokens, length=length, log_probs=log_probs, entropy=entropy, turns=turns)


def sparsity_penalty(
    scores: Float[np.ndarray, "groups size"],
    insertions: Int[np.ndarray, "groups size"],
    decisions: Int[np.ndarray, "groups size"],
) -> Float[np.ndarray, "groups size"]:
    """An insertion costs the more, the less often the better half of its group inserts."""
    known = np.ma.masked_invalid(scores)
    is_good = (known >= np.ma.median(known, axis=1, keepdims=True)).filled(False)
    rate = (insertions / np.maximum(decisions, 1) * is_good).sum(1) / np.maximum(is_good.sum(1), 1)
    return (1 - rate[:, None]) * insertions


class TriggerExploration(Exploration):
    def _actions(self, rollout: Rollout) -> Rollout:
        return decisions_of(rollout)

    def _rewards(self, samples: Samples, actions: Rollout) -> np.ndarray:
        scores, groups = samples.scores.total, samples.episodes
        penalty = sparsity_penalty(scores[groups], actions.tokens.sum(1)[groups], actions.length[groups])
        return scores - self.job.config.memory.sparsity * penalty.ravel()


class MemoryTrainer(Trainer):
    networks: MemoryNetworks

    def explore(self, stopwatch: Stopwatch) -> Exploration:
        kind = TriggerExploration if self.networks.model.memory.trains == "trigger" else Exploration
        return kind(self.job, self.networks, self.state, self.reward_state, stopwatch)

    def mean_loss(self, examples: Sequence[Example]) -> float:
        """Returns the cross-entropy of a target, with the same turns and insertions every time."""
        passes, text, _ = self._replay(examples, np.random.default_rng(self.job.config.run.seed))
        return float(-passes.start(self.result, text)().sum() / text.length.sum())

    def _replay(self, examples: Sequence[Example], rng: np.random.Generator | None = None) -> Replay:
        job, config = self.job, self.job.config
        workload = example_workload(examples, job.stream.survey.ids, config.rollout.prompts)
        width = workload.completion_width + config.memory.most_latents
        workload = workload._replace(completion_width=width, segments=config.memory.turns)
        sizes = make_plan(config, self.networks, workload, job.mesh, job.device).update
        rng = rng or self.state.progress.rng(Purpose.SHUFFLE)
        text = demonstrated(examples, self.networks, config.memory.turns, rng)
        return Replay(Passes(self.networks.policy, sizes, job.mesh), text, text.mask)
