"""The workloads: published model shapes with random weights, random prompts and random rewards."""

import dataclasses
import json
import random
import resource
import sys
from pathlib import Path
from typing import Any

GROUP_SIZE = 8
KL_COEF = 0.04
SMOLLM2_135M = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
QWEN3_1_7B = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: dict[str, Any]
    dtype: str
    prompts: int
    prompt_tokens: int
    new_tokens: int
    stop_one_in: int | None = None
    """One token id in this many ends a completion, so lengths are geometric; None for rows of equal length."""

    @property
    def stop_ids(self) -> list[int]:
        return list(range(1, 1 + self.shape["vocab_size"] // self.stop_one_in)) if self.stop_one_in else [1]


WORKLOADS = {
    "cpu": Workload(SMOLLM2_135M, "float32", 2, 64, 32),
    "cpu-ragged": Workload(SMOLLM2_135M, "float32", 4, 64, 96, 24),
    "uniform": Workload(QWEN3_1_7B, "bfloat16", 32, 256, 512),
    "ragged": Workload(QWEN3_1_7B, "bfloat16", 32, 256, 1024, 256),
    "long": Workload(QWEN3_1_7B, "bfloat16", 16, 512, 8192, 2048),
}


def write_inputs(workload: Workload, folder: Path, rows: int) -> None:
    """Writes the model folder and the prompts that both trainers read."""
    import jax
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from jaxrl.models.decoder import Decoder, random_params
    from jaxrl.weights.folders import write_json
    from jaxrl.weights.saved_model import SavedModel

    model, vocab = folder / "model", workload.shape["vocab_size"]
    # Of one length, or a special token would also match the start of other words.
    words = Tokenizer(models.WordLevel({f"t{index:06}": index for index in range(vocab)}, unk_token="t000002"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t000000", eos_token="t000001").save_pretrained(model)
    write_json(model / "config.json", workload.shape | {"tie_word_embeddings": True, "eos_token_id": 1})
    write_json(model / "generation_config.json", {"eos_token_id": workload.stop_ids})
    saved = SavedModel.open(model, weights=False)
    write_weights(model, random_params(Decoder(saved.spec), jax.random.key(0)), workload.dtype)

    rng = random.Random(0)
    prompts = (" ".join(f"t{rng.randrange(2, vocab):06}" for _ in range(workload.prompt_tokens)) for _ in range(rows))
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def write_weights(folder: Path, params: Any, dtype: str | None = None, **options: Any) -> None:
    """Writes them beside the `config.json` that they fit."""
    from jaxrl.models.tuning import by_path
    from jaxrl.weights.lazy import Lazy
    from jaxrl.weights.names import checkpoint_table
    from jaxrl.weights.reading import in_type
    from jaxrl.weights.saved_model import SavedModel
    from jaxrl.weights.tensor_files import write_tensors

    saved, leaves = SavedModel.open(folder, weights=False), {path: Lazy.of(it) for path, it in by_path(params).items()}
    write_tensors(folder, checkpoint_table(saved.family, saved.spec).export(in_type(leaves, dtype)), **options)


def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [random.Random(hash(tuple(ids))).random() for ids in completion_ids]


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
