"""Wraps a user's own advantage estimator and policy loss. Like a reward, each gets the arguments that it names."""

import dataclasses
import functools
import inspect
import reprlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError
from jaxrl.inline import InlineObject
from jaxrl.losses.policy import ClipRange, Loss, PolicyLossInputs
from jaxrl.user_code import accepted_arguments, describe_exception, import_function


@dataclasses.dataclass(frozen=True, eq=False)
class _CustomFunction:
    function: Callable[..., Any]
    key: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]]

    @classmethod
    def find(cls, name: str, modules: dict[str, ModuleType]) -> Self | None:
        """Imports and checks the function that a config value names. Returns None for a built-in name."""
        if ":" not in name:
            return None
        custom = cls(import_function(name, cls.key, modules, ConfigError))
        custom._check()
        return custom

    def _check(self) -> None:
        try:
            inspect.signature(self.function).bind(**accepted_arguments(self.function, dict.fromkeys(self.arguments)))
        except TypeError as error:
            names = ", ".join(self.arguments)
            raise ConfigError(f"{self.key} cannot be called: {error}. It is given {names}, by name.") from None

    def _call(self, *values: Any) -> Any:
        try:
            by_name = dict(zip(self.arguments, values, strict=True))
            return self.function(**accepted_arguments(self.function, by_name))
        except Exception as error:
            raise ConfigError(f"{self.key} raised {describe_exception(error)}") from error


class CustomEstimator(_CustomFunction):
    key = "algorithm.estimator"
    arguments = ("scores", "mask", "log_probs", "entropy", "parts")

    def __call__(self, scores: np.ndarray, mask: np.ndarray, *others: Any) -> np.ndarray:
        """Returns the function's advantages: one for each episode, or one for each token.

        `scores` is `[prompts, group]`. The other arrays have a row for each episode, and are grouped for the function.
        """
        group_shape = scores.shape
        by_group = jax.tree.map(lambda array: array.reshape(*group_shape, *array.shape[1:]).copy(), (mask, *others))
        result = self._call(scores.copy(), *by_group)
        try:
            values = np.array(result, np.float64)
        except (TypeError, ValueError):
            values = np.empty(0)
        if values.shape not in (group_shape, by_group[0].shape):
            raise ConfigError(
                f"{self.key} returned {_describe(result)}; it should return an array of shape {group_shape}, "
                f"or of {by_group[0].shape} for each token."
            )
        is_counted = mask.any(1) if values.shape == group_shape else mask
        values = np.where(is_counted, values.reshape(is_counted.shape), 0.0)
        if not np.isfinite(values).all():
            raise ConfigError(f"{self.key} returned NaN or an infinity. A NaN among its scores means not scored.")
        return values


class CustomLoss(_CustomFunction):
    key = "algorithm.loss"
    arguments = (*PolicyLossInputs._fields, "clip_low", "clip_high")

    @property
    def reads_reference(self) -> bool:
        return "ref_log_probs" in inspect.signature(self.function).parameters

    def _check(self) -> None:
        super()._check()
        jax.eval_shape(lambda tokens: self(tokens, ClipRange()), _dummy_inputs())

    # Compiled updates are looked up by their loss. A function may be new and compute the same, as a lambda in a loop
    # is, or be the same and read a value that has changed since. So it is what they compute that is compared.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomLoss) and self._program == other._program

    def __hash__(self) -> int:
        return hash(self._program)

    @functools.cached_property
    def _program(self) -> str:
        def with_gradient(tokens: PolicyLossInputs) -> Any:
            def total(log_probs: Array, entropy: Array) -> tuple[Array, Any]:
                loss, metrics = self(tokens._replace(log_probs=log_probs, entropy=entropy), ClipRange())
                return loss.astype(float).sum(), metrics

            return jax.value_and_grad(total, (0, 1), has_aux=True)(tokens.log_probs, tokens.entropy)

        return jax.jit(with_gradient, keep_unused=True).lower(_dummy_inputs()).as_text()

    def __call__(self, tokens: PolicyLossInputs, clips: ClipRange) -> Loss:
        result = self._call(*tokens, clips.low, clips.high)
        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        loss, metrics = result if has_metrics else (result, {})
        for values in (loss, *metrics.values()):
            if getattr(values, "shape", None) != tokens.mask.shape:
                raise ConfigError(
                    f"{self.key} returned {_describe(values)}; it should return each token's loss, in the shape of "
                    "log_probs, or that and a dict of such arrays to log."
                )
        return jnp.asarray(loss), {f"loss/{name}": values for name, values in metrics.items()}


def with_custom_loss(config: Config, function: Any) -> tuple[Config, CustomLoss | None]:
    """Returns the config and the loss that a job would hold, had its config named this function."""
    if not callable(function):
        raise ConfigError(f"loss is {reprlib.repr(function)}; it should be a function. algorithm.loss takes names.")
    inline = InlineObject.of(function, "python:loss")
    algorithm = config.algorithm.model_copy(update={"loss": inline})
    return config.model_copy(update={"algorithm": algorithm}), CustomLoss.find(inline, {})


def _dummy_inputs() -> PolicyLossInputs:
    values: Any = np.zeros((2, 3), np.float32)
    counts = values.astype(np.int32)
    return PolicyLossInputs(values, values, values, values > 0, values, values, values, counts, counts)


def _describe(value: Any) -> str:
    return f"an array of shape {value.shape}" if hasattr(value, "shape") else reprlib.repr(value)
