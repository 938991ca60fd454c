"""Lists the supported model families, and translates a `config.json` into a `ModelSpec`."""

from collections.abc import Mapping
from typing import Any

import pydantic

from jaxrl.errors import ModelError
from jaxrl.models.families.dense import ERNIE_4_5, LLAMA, QWEN2, QWEN3
from jaxrl.models.families.family import Family
from jaxrl.models.families.gemma import GEMMA3_TEXT, GEMMA4_TEXT
from jaxrl.models.families.gemma_vision import GEMMA3, GEMMA4
from jaxrl.models.families.gpt_oss import GPT_OSS
from jaxrl.models.families.mistral import MINISTRAL, MINISTRAL3, MISTRAL, MISTRAL3
from jaxrl.models.families.moe import ERNIE_4_5_MOE, GLM_4_5, QWEN3_MOE
from jaxrl.models.families.olmo import OLMO2, OLMO3
from jaxrl.models.families.phi import PHI3
from jaxrl.models.families.qwen_hybrid import QWEN3_5, QWEN3_5_MOE, QWEN3_5_MOE_TEXT, QWEN3_5_TEXT, QWEN3_NEXT
from jaxrl.models.families.smollm import SMOLLM3
from jaxrl.models.families.vision_language import ERNIE_4_5_VL, QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE
from jaxrl.models.spec import ModelSpec
from jaxrl.settings import first_problem

FAMILIES = {
    family.model_type: family
    for family in (
        *(LLAMA, QWEN2, QWEN3, ERNIE_4_5),
        *(SMOLLM3, MISTRAL, MINISTRAL, MINISTRAL3, MISTRAL3, PHI3, OLMO2, OLMO3),
        *(QWEN3_MOE, ERNIE_4_5_MOE, GLM_4_5, GPT_OSS),
        *(QWEN3_NEXT, QWEN3_5, QWEN3_5_TEXT, QWEN3_5_MOE, QWEN3_5_MOE_TEXT),
        *(GEMMA3_TEXT, GEMMA4_TEXT),
        *(GEMMA3, GEMMA4),
        *(QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE, ERNIE_4_5_VL),
    )
}
# Baidu publishes this family under another name than transformers gives it.
_ALIASES = {"ernie4_5_moe_vl": ERNIE_4_5_VL}


def describe(config: Mapping[str, Any], where: str) -> tuple[Family, ModelSpec]:
    """Returns the family and the spec that a `config.json` describes. `where` names that file in errors."""
    family = (FAMILIES | _ALIASES).get(str(config.get("model_type")))
    architectures = config.get("architectures") or []
    if family is None or (architectures and family.architecture not in architectures):
        supported = ", ".join(f"{known.model_type} ({known.architecture})" for known in FAMILIES.values())
        raise ModelError(
            f"{where} describes an unsupported architecture: model_type {config.get('model_type')!r}, "
            f"architectures {architectures}. jaxrl supports {supported}."
        )
    try:
        return family, family.spec(config)
    except pydantic.ValidationError as error:
        raise ModelError(f"{where}: {' '.join(first_problem(error))}.") from None
    except ModelError as error:
        raise ModelError(f"{where}: {error}") from None
