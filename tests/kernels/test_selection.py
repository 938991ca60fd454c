"""The TPU's kernels run here in interpret mode, and those of a GPU really fail."""

import jax
import pytest

from jaxrl.kernels import fused_attention
from jaxrl.kernels.plain_attention import dense_attention
from jaxrl.kernels.selection import AttentionShape, ExpertShape, attention_fault, expert_fault, select_kernel
from jaxrl.models.layers.moe import ExpertGating

SHAPE = AttentionShape(queries_per_key=2, head_size=16, is_causal=True)


def select(offered, wanted="auto", dtype="bfloat16"):
    return select_kernel("model.attention", wanted, offered, dtype, attention_fault, [SHAPE])


def test_a_kernel_that_fails_gives_way_to_the_next_and_says_why(caplog):
    assert select(["cudnn", "splash"]) == "splash"
    assert "using splash in place of cudnn, since it failed on a small input (" in caplog.text


def test_the_other_kernels_that_can_be_interpreted_pass_their_check():
    assert attention_fault("splash", AttentionShape(1, 16, is_causal=False)) is None
    experts = ExpertShape(hidden_size=32, width=16, has_biases=True, rank=4, gating=ExpertGating("silu", clamp=7))
    assert expert_fault("megablox", experts) is None


def without_the_mask(query, key, value, visible, is_causal):
    return jax.nn.dot_product_attention(query, key, value, is_causal=is_causal)


def without_the_keys_gradient(query, key, value, visible, is_causal):
    return dense_attention(query, jax.lax.stop_gradient(key), value, visible)


def with_nan(query, key, value, visible, is_causal):
    return dense_attention(query, key, value, visible).at[0, 0].set(float("nan"))


@pytest.mark.parametrize(
    ("kernel", "part"), [(without_the_mask, "result"), (without_the_keys_gradient, "gradient"), (with_nan, "result")]
)
def test_a_kernel_that_differs_gives_way_to_the_plain_one(monkeypatch, caplog, kernel, part):
    monkeypatch.setitem(fused_attention.KERNELS, kernel.__name__, kernel)
    assert select([kernel.__name__]) == "plain"
    assert f"since its {part} differs from the plain one's" in caplog.text


def test_float32_takes_the_plain_kernel_and_warns_only_if_another_was_named(caplog):
    assert select(["splash"], dtype="float32") == "plain"
    assert not caplog.text
    assert select(["splash"], "splash", "float32") == "plain"
    assert "it needs model.dtype bfloat16" in caplog.text
