"""AdamW and its schedule."""

import jax
import optax

from jaxrl.config.sections import OptimizerConfig


def learning_rate_schedule(config: OptimizerConfig, total_steps: int) -> optax.Schedule:
    peak, final, decay_steps = (
        config.learning_rate,
        config.final_learning_rate,
        max(total_steps - config.warmup_steps, 1),
    )
    decay = {
        "constant": optax.constant_schedule(peak),
        "linear": optax.linear_schedule(peak, final, decay_steps),
        "cosine": optax.cosine_decay_schedule(peak, decay_steps, alpha=final / peak if peak else 0),
    }[config.schedule]
    if not config.warmup_steps:
        return decay
    return optax.join_schedules([optax.linear_schedule(0, peak, config.warmup_steps), decay], [config.warmup_steps])


def make_optimizer(config: OptimizerConfig, total_steps: int) -> optax.GradientTransformation:
    """Every setting gives a state of the same structure, which checkpoints depend on."""
    return optax.adamw(
        learning_rate_schedule(config, total_steps),
        *config.betas,
        eps=config.eps,
        weight_decay=config.weight_decay,
        mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
    )
