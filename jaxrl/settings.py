"""The base of every config section."""

import reprlib
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from jaxrl.errors import ConfigError, suggest
from jaxrl.inline import InlineObject

_Item = TypeVar("_Item")
# A list in a config, where one item alone will do.
Several = Annotated[
    tuple[_Item, ...], pydantic.BeforeValidator(lambda given: (given,) if isinstance(given, str | int) else given)
]


class BaseConfig(pydantic.BaseModel):
    """Frozen and hashable, so that a section can be a static argument of `jax.jit`. Unknown keys are errors."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _refuse_switch_as_number(cls, given: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
        # YAML reads `on` and `no` as booleans, which pydantic would take for 1 and 0.
        value = validate(given)
        if isinstance(given, bool) and not isinstance(value, bool):
            raise ValueError("it should be a number")
        return value


def one_of_or_own(*built_in: str, own: str = "function") -> pydantic.PlainValidator:
    def validate(given: Any) -> Any:
        if callable(given):
            return InlineObject.code(given)
        if given in built_in or (isinstance(given, str) and ":" in given):
            return given
        raise ValueError(f"it should be a built-in name or file.py:{own}. {suggest(str(given), built_in)[:-1]}")

    return pydantic.PlainValidator(validate, json_schema_input_type=Literal[built_in] | str)


# pydantic would make plain text of it.
KEEP_GIVEN = pydantic.WrapValidator(
    lambda given, validate: given if isinstance(given, InlineObject) else validate(given)
)
# From Python, such a key may be given the function itself.
NameOrCode = Annotated[
    str, KEEP_GIVEN, pydantic.BeforeValidator(lambda it: InlineObject.code(it) if callable(it) else it)
]


def first_problem(error: pydantic.ValidationError) -> tuple[str, str]:
    """Returns the dotted key of the first fault, and the rest of a sentence about it."""
    fault = error.errors()[0]
    key = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "missing":
        return key, "is missing"
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return key, f"is {reprlib.repr(fault['input'])}; {reason}"


def checked(kind: Any, prefix: str = "", /, **values: Any) -> Any:
    """Makes a section from a function's arguments, whose names are its keys after `prefix`."""
    try:
        return kind(**values)
    except pydantic.ValidationError as error:
        raise ConfigError(f"{prefix}{' '.join(first_problem(error))}.") from None
