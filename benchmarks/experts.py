"""One mixture-of-experts layer, forward and backward, with 8 experts and with 64, beside transformers' own."""

import argparse
import statistics
import time
from collections.abc import Callable

TOKENS = 4096
HIDDEN = 1024
WIDTH = 512
TOP_K = 2


def jaxrl_layer(experts: int) -> Callable[[], object]:
    import jax

    from jaxrl.models.layers.moe import MoE
    from jaxrl.models.spec import ExpertsSpec
    from jaxrl.sharding.compilation import Program
    from jaxrl.sharding.devices import Device, prepare_runtime

    prepare_runtime()
    dtype = Device.local().compute_type("auto")
    layer = MoE(ExpertsSpec(count=experts, top_k=TOP_K, width=WIDTH, norm_floor=0.0))
    hidden = jax.random.normal(jax.random.key(0), (1, TOKENS, HIDDEN), dtype)
    params = jax.tree.map(lambda leaf: leaf.astype(dtype), jax.jit(layer.init)(jax.random.key(1), hidden, None))
    gradient = jax.grad(lambda params, hidden: (layer.apply(params, hidden, None)[0] ** 2).sum(), (0, 1))
    program = Program("the layer", jax.jit(gradient).trace(params, hidden)).compiled()
    return lambda: jax.block_until_ready(program(params, hidden))


def transformers_layer(experts: int, implementation: str) -> Callable[[], object]:
    import torch
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts_per_tok": TOP_K}
    config = Qwen3MoeConfig(**sizes, num_experts=experts, norm_topk_prob=True, experts_implementation=implementation)
    place = {"device": "cuda", "dtype": torch.bfloat16} if torch.cuda.is_available() else {}
    layer = Qwen3MoeSparseMoeBlock(config).to(**place)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    hidden = torch.randn(1, TOKENS, HIDDEN, requires_grad=True, **place)
    return lambda: torch.autograd.grad(layer(hidden).square().sum(), [hidden, *layer.parameters()])[0].sum().item()


def median_seconds(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--transformers", nargs="*", default=["grouped_mm"], choices=["grouped_mm", "eager"])
    arguments = parser.parse_args()
    sides = {"jaxrl": jaxrl_layer} | {
        f"transformers ({kind})": lambda experts, kind=kind: transformers_layer(experts, kind)
        for kind in arguments.transformers
    }
    for name, layer in sides.items():
        few, many = (median_seconds(layer(experts), arguments.repeats) for experts in (8, 64))
        print(f"{name}: {few * 1e3:,.1f} ms with 8 experts, {many * 1e3:,.1f} ms with 64: {many / few:.2f} times")


if __name__ == "__main__":
    main()
