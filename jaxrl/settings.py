"""Defines the base class and the validators that all config sections share."""

import reprlib
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from jaxrl.errors import ConfigError, suggest
from jaxrl.inline import InlineObject

_Item = TypeVar("_Item")
# A list in a config, where one item alone will do.
OneOrMany = Annotated[
    tuple[_Item, ...], pydantic.BeforeValidator(lambda raw: (raw,) if isinstance(raw, str | int) else raw)
]


class BaseConfig(pydantic.BaseModel):
    """The base of every config section. Unknown keys are errors.

    It is frozen and hashable, so that a section can be a static argument of `jax.jit`.
    """

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _refuse_switch_as_number(cls, raw: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
        # YAML reads `on` and `no` as booleans, which pydantic would take for 1 and 0.
        value = validate(raw)
        if isinstance(raw, bool) and not isinstance(value, bool):
            raise ValueError("it should be a number")
        return value


def builtin_or_custom(*built_in: str, own: str = "function") -> pydantic.PlainValidator:
    """Returns a validator that takes a built-in name, `file.py:function`, or the function itself."""

    def validate(value: Any) -> Any:
        if callable(value):
            return InlineObject.code(value)
        if value in built_in or (isinstance(value, str) and ":" in value):
            return value
        raise ValueError(f"it should be a built-in name or file.py:{own}. {suggest(str(value), built_in)[:-1]}")

    return pydantic.PlainValidator(validate, json_schema_input_type=Literal[built_in] | str)


# Keeps an `InlineObject`, which pydantic would turn into a plain string.
KEEP_INLINE = pydantic.WrapValidator(
    lambda value, validate: value if isinstance(value, InlineObject) else validate(value)
)
# From Python, such a key may be given the function itself.
NameOrCode = Annotated[
    str, KEEP_INLINE, pydantic.BeforeValidator(lambda value: InlineObject.code(value) if callable(value) else value)
]


def first_problem(error: pydantic.ValidationError) -> tuple[str, str]:
    """Returns the dotted key of the first fault, and the rest of a sentence about it."""
    fault = error.errors()[0]
    key = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "missing":
        return key, "is missing"
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return key, f"is {reprlib.repr(fault['input'])}; {reason}"


def checked(config_class: Any, prefix: str = "", /, **values: Any) -> Any:
    """Builds a config section from a function's arguments. An error names the argument: `prefix` and then the key."""
    try:
        return config_class(**values)
    except pydantic.ValidationError as error:
        raise ConfigError(f"{prefix}{' '.join(first_problem(error))}.") from None
