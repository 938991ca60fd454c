"""The counter behind `make h100`, on programs whose cost is known, and the decode loop as it counts it."""

import importlib.util
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.h100.deviceless import abstract, as_on_gpu, compile_for_h100, h100_mesh
from benchmarks.h100.hlo_cost import Cost, Kernel, kernels_of, total
from benchmarks.h100.step import LOOP_TEST_SECONDS, Use, charged
from benchmarks.planned import PlannedJob
from jaxrl.config.loading import load_config
from jaxrl.kernels.fused_attention import fused_attention
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import AXES
from jaxrl.sharding.rules import bytes_per_device
from tests import tiny

has_compiler = all(map(importlib.util.find_spec, ("tokamax", "jax_plugins")))
pytestmark = [pytest.mark.h100, pytest.mark.skipif(not has_compiler, reason="needs what `make h100` installs")]
SIDE = 4096
MATRIX_BYTES, PRODUCT_FLOPS = 2 * SIDE**2, 2 * SIDE**3
MATRIX, STACK, ROW = ((SIDE, SIDE), "bfloat16"), ((10, SIDE, SIDE), "bfloat16"), ((1, SIDE), "bfloat16")
NUMBER, PLACES = ((), "int32"), ((64,), "int32")


def counted(function, *shapes, mesh=None, donate=(), **options):
    mesh = mesh or h100_mesh()
    arguments = [abstract(shape, dtype, mesh, *spec) for shape, dtype, *spec in shapes]
    with as_on_gpu():
        lowered = jax.jit(function, donate_argnums=donate).lower(*arguments)
    return kernels_of(compile_for_h100(lowered, **options).as_text())


@pytest.mark.parametrize("by_triton", [True, False])
def test_a_product_is_one_kernel_whoever_computes_it(by_triton):
    cost = total(counted(jnp.matmul, MATRIX, MATRIX, xla_gpu_enable_triton_gemm=by_triton))
    assert (cost.kernels, cost.bytes, cost.flops) == (1, 3 * MATRIX_BYTES, PRODUCT_FLOPS)
    assert cost.seconds == pytest.approx(PRODUCT_FLOPS / 798e12 + 2e-6)


def test_a_loop_of_known_length_counts_every_turn():
    sums = counted(lambda x, ys: jax.lax.scan(lambda x, y: (x + y, None), x, ys)[0], MATRIX, STACK, donate=0)
    products = counted(lambda x, ys: jax.lax.scan(lambda x, y: (x @ y, None), x, ys)[0], MATRIX, STACK)
    assert total(sums).bytes == pytest.approx(10 * 3 * MATRIX_BYTES, rel=0.01)
    assert total(products).flops == 10 * PRODUCT_FLOPS


def test_a_step_is_charged_for_each_call_and_each_turn_of_an_open_loop():
    kernels = counted(lambda x, y, n: jax.lax.fori_loop(0, n, lambda _, x: x @ y, x @ x), MATRIX, MATRIX, NUMBER)
    *launched, waits = charged(Use("update", None, calls=3, iterations=20), kernels)
    assert total(launched).flops == (3 + 20) * PRODUCT_FLOPS
    assert waits.cost.seconds == pytest.approx(20 * LOOP_TEST_SECONDS)


@pytest.mark.parametrize(
    ("function", "shapes", "rows"),
    [
        (lambda x, at: x[at], [MATRIX, PLACES], 64),
        (lambda x, new, at: jax.lax.dynamic_update_slice(x, new, (at, 0)), [MATRIX, ROW, NUMBER], 1),
        (lambda x, at: x.at[at].add(1, unique_indices=True), [MATRIX, PLACES], 64),
    ],
    ids=["gather", "update", "scatter"],
)
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_only_the_rows_that_are_touched_are_moved(function, shapes, rows):
    assert total(counted(function, *shapes, donate=0)).bytes == pytest.approx(2 * rows * 2 * SIDE, rel=0.01)


def test_four_cards_share_a_product_and_exchange_its_result():
    cost = total(counted(jnp.matmul, (*MATRIX, None, "x"), (*MATRIX, "x"), mesh=h100_mesh(x=4)))
    assert (cost.flops, cost.collective_bytes) == (PRODUCT_FLOPS / 4, MATRIX_BYTES)


def test_fused_attention_is_charged_its_blocks_and_at_a_published_size_its_published_time():
    def gradients(query, key, value, visible):
        attend = lambda *inputs: fused_attention("tokamax", *inputs, visible, is_causal=True)  # noqa: E731
        return jax.vjp(attend, query, key, value)[1](query)

    heads = (8, 2048, 16, 128), "bfloat16"
    kernels = counted(gradients, heads, heads, heads, ((8, 2048, 2048), "bool"))
    costs = sorted((kernel.cost for kernel in kernels if "mosaic" in kernel.label), key=lambda cost: cost.flops)
    scores = 8 * 16 * np.kron(np.tri(2048 // 128), np.ones((128, 128))).sum()
    assert [cost.flops for cost in costs] == [products * 2 * 128 * scores for products in (2, 3, 4)]
    forward, *backward = (cost.seconds - 2e-6 for cost in costs)
    assert (forward, math.fsum(backward)) == pytest.approx((0.280e-3, 0.953e-3))


def test_a_loop_in_a_layer_is_refused_and_that_of_top_p_turns_at_every_step():
    def kernels(loop):
        return [Kernel("one", Cost(kernels=1), loop)]

    use = Use("decode", None, calls=2, iterations=16)
    assert total(charged(use, kernels("while.3 vmap(vmap())/while"), steps_per_check=4)).kernels == 64
    with pytest.raises(ValueError, match="loop in a layer"):
        charged(use, kernels("while.4 Decoder/Layer/attention/while"))


@pytest.mark.parametrize("family", [{}, tiny.QWEN3_MOE], ids=["dense", "experts"])
def test_decoding_copies_no_pool_or_weight_sorts_no_vocabulary_and_has_no_loop_in_a_layer(tmp_path, family):
    sizes = {"vocab_size": 50_000, "hidden_size": 1024, "intermediate_size": 4096, "moe_intermediate_size": 2048}
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | family | sizes | {"head_dim": 128}))
    rollout = {"prompts": 1, "max_new_tokens": 8192, "top_k": 50, "top_p": 0.9}
    config = load_config(model={"path": str(tmp_path)}, rollout=rollout)
    with as_on_gpu():
        job = PlannedJob.of(config, 64, h100_mesh(**dict.fromkeys(AXES, 1)), Device(70 * GIB, is_cpu=False))
        sampler = job.plan.engine
        kernels = kernels_of(compile_for_h100(job.sampler.decode[sampler.buckets[0]].lower()).as_text())
    needed = bytes_per_device(job.policy.inference_model.shapes(job.mesh)) + sampler.cache_bytes
    assert len({kernel.loop for kernel in kernels if kernel.loop}) == 1
    assert total(kernel for kernel in kernels if not kernel.loop).bytes < 0.01 * needed
    assert 1 < total(kernels).bytes / sampler.steps_per_check / needed < 1.2
    assert total(kernel for kernel in kernels if "sort" in kernel.label).bytes < 0.01 * needed
