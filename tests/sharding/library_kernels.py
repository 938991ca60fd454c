"""Runs the TPU's kernels in interpret mode on a mesh of eight, and prints their largest gaps to the plain ones."""

import json

import jax
import numpy as np

from jaxrl.kernels.attention import PackedAttention
from jaxrl.kernels.expert_weights import ExpertAdapter, ExpertLinear, ExpertWeights
from jaxrl.kernels.experts import apply_experts
from jaxrl.sharding.mesh import MeshConfig, make_mesh

rng = np.random.default_rng(0)


def noise(*shapes):
    return [rng.normal(size=shape).astype(np.float32) / 2 for shape in shapes]


def largest_gap(function, kernel, inputs):
    def results(kernel, inputs):
        value, pull_back = jax.vjp(lambda *inputs: function(kernel, *inputs), *inputs)
        return value, pull_back(inputs[0])

    with jax.set_mesh(make_mesh(MeshConfig(fsdp=2, tensor=2, expert=2))):
        split = jax.jit(results, static_argnums=0)(kernel, inputs)
    whole = jax.jit(results, static_argnums=0)("plain", inputs)
    return max(
        jax.tree.leaves(jax.tree.map(lambda got, want: float(np.abs(np.asarray(got) - want).max()), split, whole))
    )


def attention(kernel, query, key, value):
    return PackedAttention.causal(4, 20).replace(kernel=kernel)(query, key, value, None, 7)[0]


def projection(inputs, outputs):
    weight, bias, *adapter = noise((4, outputs, inputs), (4, outputs), (4, 2, inputs), (4, outputs, 2), (4, 1))
    return ExpertLinear(weight, bias, ExpertAdapter(*adapter))


def experts(kernel, hidden, gates, weights):
    return apply_experts(hidden, gates, CHOSEN, weights, kernel)


if __name__ == "__main__":
    CHOSEN = rng.integers(4, size=(4, 10, 2))
    weights = ExpertWeights(projection(8, 6), projection(8, 6), projection(6, 8))
    gaps = {
        "splash": largest_gap(attention, "splash", noise((4, 20, 4, 8), (4, 20, 1, 8), (4, 20, 1, 8))),
        "megablox": largest_gap(experts, "megablox", [*noise((4, 10, 8), (4, 10, 2)), weights]),
    }
    print(json.dumps(gaps))
