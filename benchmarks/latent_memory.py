"""Decoding with a latent memory, against plain decoding and against recomputation, at the shape of SmolLM2-135M."""

import argparse
import functools
import time

import jax
import numpy as np

from benchmarks.experts import median_seconds
from benchmarks.workloads import SMOLLM2_135M
from jaxrl.config.memory import MemoryShape
from jaxrl.data.batch import RolloutBatch
from jaxrl.kernels.attention import PackedAttention
from jaxrl.memgen.decoding import MemoryInferenceModel, MemoryStep
from jaxrl.memgen.model import MemoryModel, MemorySpec, Submodel
from jaxrl.models.decoder import Decoder, parameter_shapes
from jaxrl.models.families import describe
from jaxrl.models.trainable import Params, TrainableSpec
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.decode_step import DecodeStep
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import choose_sizes
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.devices import Device, prepare_runtime
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.sharding.rules import bytes_per_device

SHAPE = SMOLLM2_135M | {"tie_word_embeddings": True}
PROMPT = list(range(64))
TOKENS = 256
SENTENCE = 16


def recomputation_seconds(model: Decoder, params: Params, lengths: list[int]) -> float:
    """One pass of the reasoner over the prefix for each token. It is flattered: no weaver, and lengths rounded down."""

    @jax.jit
    def next_token(params: Params, ids: jax.Array) -> jax.Array:
        attention = PackedAttention.causal(*ids.shape)
        hidden = model.run(params, model.embed(params, ids), attention.depth, attention).hidden
        return model.logits(params, hidden[:, -1:]).argmax()

    widths = [length // 64 * 64 for length in lengths]
    for width in set(widths):
        next_token(params, np.zeros((1, width), np.int32)).block_until_ready()
    start = time.perf_counter()
    for width in widths:
        next_token(params, np.zeros((1, width), np.int32)).block_until_ready()
    return time.perf_counter() - start


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.latent_memory", description=__doc__).parse_args()
    prepare_runtime()
    device = Device.local()
    mesh = make_mesh(MeshConfig(), jax.devices()[:1])
    spec = describe(SHAPE, "")[1]
    adapted = tuple(f"layer_{at}/attention/{name}" for at in range(len(spec.layers)) for name in ("query", "value"))
    weaver = Submodel(spec, TrainableSpec(adapted=adapted, rank=16, alpha=32), is_shared=True)
    memory = MemorySpec(shape=MemoryShape(), weaver=weaver, trigger=None, mode="always")
    bare = Decoder(spec, device.compute_type("auto"))
    rng = np.random.default_rng(0)
    inference_model = MemoryInferenceModel(MemoryModel(spec, bare.dtype, memory=memory))
    whole = jax.NamedSharding(mesh, jax.P())
    params = jax.tree.map(
        lambda it: jax.device_put(np.asarray(0.02 * rng.standard_normal(it.shape, np.float32), it.dtype), whole),
        inference_model.shapes(mesh),
    )
    own = {name: params[name] for name in parameter_shapes(spec)}
    config = RolloutConfig(prompts=1, group_size=1, max_new_tokens=TOKENS, ignore_eos=True)

    def decode(step: DecodeStep, params: Params) -> RolloutBatch:
        sizes = choose_sizes(step.inference_model, config, len(PROMPT), mesh, device, bytes_per_device(params))
        return Engine(step, params, mesh, StopCriteria(), sizes).generate([PROMPT], jax.random.key(0))

    # Every sixteenth token that this model draws is made a delimiter. Each one changes the tokens after it.
    step = MemoryStep(inference_model, SamplingParams())
    is_delimiter = np.zeros(spec.vocab_size, bool)
    places = SENTENCE * np.arange(memory.shape.max_insertions + 1)
    for place in places:
        params["is_delimiter"] = jax.device_put(is_delimiter.copy(), whole)
        rollout = decode(step, params)
        is_delimiter[rollout.token_ids[0, place + SENTENCE - 1]] = True
    assert rollout.turns is not None
    (turn,) = rollout.turns[0]
    assert np.flatnonzero(turn.choices["insertions"]).tolist() == places.tolist()

    plain = functools.partial(decode, DecodeStep(InferenceModel(bare), SamplingParams()), own)
    plain()
    rounds = [(median_seconds(plain, 1), median_seconds(functools.partial(decode, step, params), 1)) for _ in range(3)]
    without, with_memory = np.median(rounds, axis=0)
    recomputing = recomputation_seconds(bare, own, (len(PROMPT) + np.flatnonzero(np.array(turn.fed) >= 0)).tolist())
    print(f"Without memory: {without:.1f} s")
    print(f"With memory: {with_memory:.1f} s, {with_memory / without:.2f} times as long")
    print(f"Recomputing the prefix: {recomputing:.1f} s, {recomputing / with_memory:.1f} times as long as with memory")


if __name__ == "__main__":
    main()
