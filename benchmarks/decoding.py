"""Speculative and int8 decoding against plain decoding, on a random model of GLM-4.5's form."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.experts import median_seconds
from jaxrl.data.batch import RolloutBatch
from jaxrl.models.decoder import Decoder, random_params, weight_shapes
from jaxrl.models.families import describe
from jaxrl.models.trainable import Params, SplitParams, by_path, from_paths
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import choose_sizes
from jaxrl.rollout.speculation import step_for
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.devices import Device, prepare_runtime
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.sharding.rules import bytes_per_device

SHAPE = {
    "model_type": "glm4_moe",
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 512,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}


def weights_with_head(model: Decoder, *, good: bool) -> SplitParams:
    """Damped layers leave a model that mostly looks at its last token, and a good head is one that does the same."""
    leaves = by_path(random_params(model, jax.random.key(0)))
    leaves = {
        path: leaf * (0.003 if path.endswith(("down/weight", "output/weight")) else 1) for path, leaf in leaves.items()
    }
    leaves |= {"draft/merge/weight": jnp.eye(*leaves["draft/merge/weight"].shape)} if good else {}
    parts = (by_path(part).items() for part in weight_shapes(model))
    return SplitParams(*(from_paths({path: leaves[path].astype(like.dtype) for path, like in part}) for part in parts))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32], help="completions at once (default: 1 32)")
    parser.add_argument("--tokens", type=int, default=48, help="in each (default: 48)")
    parser.add_argument("--drafts", type=int, default=2, help="drafted tokens a pass (default: 2)")
    arguments = parser.parse_args()
    prepare_runtime()
    device = Device.local()
    mesh = make_mesh(MeshConfig(), jax.devices()[:1])
    model = Decoder(describe(SHAPE, "")[1], device.compute_type("auto"))
    drafts = arguments.drafts
    good, useless = (
        jax.device_put(weights_with_head(model, good=it), jax.NamedSharding(mesh, jax.P())) for it in (True, False)
    )
    ways = {
        "plain": (InferenceModel(model), good),
        "int8": (InferenceModel(model, int8=True), good),
        "good head": (InferenceModel(model, draft_tokens=drafts), good),
        "useless head": (InferenceModel(model, draft_tokens=drafts), useless),
    }

    def decode(inference_model: InferenceModel, params: Params, config: RolloutConfig) -> RolloutBatch:
        sizes = choose_sizes(inference_model, config, 16, mesh, device, bytes_per_device(params))
        step = step_for(inference_model, SamplingParams.of(config))
        return Engine(step, params, mesh, StopCriteria(), sizes).generate([list(range(16))], jax.random.key(0))

    for rows in arguments.rows:
        config = RolloutConfig(
            prompts=1, group_size=rows, max_new_tokens=arguments.tokens, temperature=0.3, ignore_eos=True
        )
        seconds = {}
        for name, (inference_model, weights) in ways.items():
            run = functools.partial(decode, inference_model, inference_model.params(weights, mesh), config)
            (drafted, kept) = np.sum(run().draft_counts, 0)
            seconds[name] = median_seconds(run, 3)
            acceptance = f", {kept / drafted:.0%} of drafts kept" if drafted else ""
            speed = rows * arguments.tokens / seconds[name]
            gain = seconds["plain"] / seconds[name]
            print(f"{rows} rows, {name}: {speed:,.0f} tokens/s, {gain:.2f} times plain{acceptance}")


if __name__ == "__main__":
    main()
