"""Which rewards a run uses."""

from typing import Any

import pydantic

from jaxrl.settings import Settings


class RewardConfig(Settings):
    name: str
    """`exact_match`, `file.py:function` or `package.module:function`."""
    weight: float = 1.0
    """Multiplies this reward's term in the sum."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _allow_bare_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @property
    def label(self) -> str:
        """The name in metrics."""
        return self.name.rpartition(":")[2]
