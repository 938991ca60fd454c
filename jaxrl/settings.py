"""The base of every config section."""

import reprlib
from typing import Annotated, Any, TypeVar

import pydantic

_Item = TypeVar("_Item")
# A list in a config, where one item alone will do.
Several = Annotated[
    tuple[_Item, ...], pydantic.BeforeValidator(lambda given: (given,) if isinstance(given, str | int) else given)
]


class Settings(pydantic.BaseModel):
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


def first_problem(error: pydantic.ValidationError) -> tuple[str, str]:
    """Returns the dotted key of the first fault, and the rest of a sentence about it."""
    fault = error.errors()[0]
    key = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "missing":
        return key, "is missing"
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return key, f"is {reprlib.repr(fault['input'])}; {reason}"
