"""Runs the real engine on the CPU, at a GPU's sizes but without a model, to see which programs it calls how often."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.models.decoder import Decoder, DecoderOutput, random_params
from jaxrl.models.families import describe
from jaxrl.rollout.decode_step import DecodeStep, flat
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.programs import EnginePrograms
from jaxrl.rollout.requests import Request, group_requests
from jaxrl.rollout.sampling import SampledToken, SamplingParams
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import EngineState
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.mesh import MeshConfig, make_mesh

_STOP = 1
_SMALLEST_MODEL = {
    "model_type": "llama",
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 2),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 1),
}


class Call(NamedTuple):
    program: str
    """A field of `EnginePrograms`."""
    key: Any
    iterations: int
    """Of its loop."""


@dataclasses.dataclass(frozen=True)
class _ScriptedStep(DecodeStep):
    """Ends member n of a group at the length that its prompt's token n gives. `turn` counts the loop's iterations."""

    group_size: int = 1

    def __call__(self, inputs, episodes, attention, caches):
        return super().__call__(inputs, episodes.replace(turn=episodes.turn + 1), attention, caches)

    def read(self, inputs, episodes, attention, caches):
        return super().read(inputs, episodes.replace(turn=episodes.turn + 1), attention, caches)

    def _forward(self, inputs, episodes, attention, caches):
        hidden = jnp.zeros((*flat(attention.offset).shape, _SMALLEST_MODEL["hidden_size"]))
        return DecoderOutput(hidden, caches, [])

    def _sample(self, inputs, episodes, row, logits):
        is_last = episodes.length[row] + 1 >= episodes.prompt[row, row % self.group_size]
        return SampledToken(is_last * _STOP, jnp.float32(0), jnp.float32(0))


class _Recorded:
    """Stands in for a program, or for a dict of them, and notes each call."""

    def __init__(self, calls: list[Call], name: str, program: Any, key: Any = None):
        self._calls, self._name, self._program, self._key = calls, name, program, key

    def __getitem__(self, key: Any) -> Callable[..., Any]:
        return _Recorded(self._calls, self._name, self._program[key], key)

    def __call__(self, *arguments: Any) -> Any:
        has_loop = self._name in ("decode", "read")
        before = _iterations(arguments[1]) if has_loop else 0
        result = self._program(*arguments)
        self._calls.append(Call(self._name, self._key, _iterations(result) - before if has_loop else 0))
        return result


def _iterations(state: EngineState) -> int:
    return int(np.array(state.episodes.turn)[0, 0])


def rehearse(sizes: EngineSizes, lengths_by_step: Sequence[np.ndarray], prompt_tokens: int, ahead: int) -> list[Call]:
    """Returns the calls of a whole run whose completions have these lengths, with `max_staleness` at `ahead`."""
    model = Decoder(describe(_SMALLEST_MODEL, "")[1])
    params = random_params(model, jax.random.key(0))
    step = _ScriptedStep(InferenceModel(model), SamplingParams(), group_size=sizes.group_size)
    sizes = dataclasses.replace(sizes, cache_type="float32")
    engine = Engine(step, params, make_mesh(MeshConfig()), StopCriteria({_STOP}), sizes)
    calls: list[Call] = []
    programs = engine.programs._asdict()
    engine.programs = EnginePrograms(**{name: _Recorded(calls, name, program) for name, program in programs.items()})

    queue = collections.deque(_requests(lengths, sizes.group_size, prompt_tokens) for lengths in lengths_by_step)
    while queue:
        engine.run([request for requests in list(queue)[: 1 + ahead] for request in requests], until=queue[0])
        queue.popleft()
    return calls


def _requests(lengths: np.ndarray, group_size: int, prompt_tokens: int) -> list[Request]:
    prompts = np.pad(lengths.reshape(-1, group_size), ((0, 0), (0, prompt_tokens - group_size)))
    return group_requests(prompts.tolist(), group_size, jax.random.key(0))
