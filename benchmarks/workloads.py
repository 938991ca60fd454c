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
QWEN3_8B = QWEN3_1_7B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
QWEN3_30B_A3B = QWEN3_1_7B | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
QWEN3_5_2B = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "mtp_num_hidden_layers": 0,
}
SMALL_QWEN3_5 = QWEN3_5_2B | {
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
}
GEMMA3_1B = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}
QWEN2_5_VL_3B = {
    "model_type": "qwen2_5_vl",
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "out_hidden_size": 2048,
    },
}
SMALL_QWEN2_5_VL = {
    "model_type": "qwen2_5_vl",
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {
        "depth": 8,
        "hidden_size": 320,
        "intermediate_size": 856,
        "num_heads": 4,
        "out_hidden_size": 512,
        "fullatt_block_indexes": [3, 7],
    },
}


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: dict[str, Any]
    dtype: str
    """Of the stored weights. Each trainer chooses the type that it computes in."""
    prompts: int
    prompt_tokens: int
    new_tokens: int
    stop_one_in: int | None = None
    """One token id in this many ends a completion, so lengths are geometric; None for rows of equal length."""
    image_side: int | None = None
    """Each prompt also has a square image of this many pixels a side."""

    @property
    def stop_ids(self) -> list[int]:
        return list(range(1, 1 + self.shape["vocab_size"] // self.stop_one_in)) if self.stop_one_in else [1]

    @property
    def settings(self) -> dict[str, Any]:
        """The sections of jaxrl's config that describe the work."""
        rollout = {"prompts": self.prompts, "group_size": GROUP_SIZE, "max_new_tokens": self.new_tokens}
        return {"rollout": rollout | {"ignore_eos": self.stop_one_in is None}, "algorithm": {"kl_coef": KL_COEF}}

    def with_layers(self, layers: int) -> "Workload":
        return dataclasses.replace(self, shape=self.shape | {"num_hidden_layers": layers})


WORKLOADS = {
    "cpu": Workload(SMOLLM2_135M, "float32", 2, 64, 32),
    "cpu-ragged": Workload(SMOLLM2_135M, "float32", 4, 64, 96, 24),
    "cpu-images": Workload(SMALL_QWEN2_5_VL, "float32", 2, 32, 32, image_side=280),
    "cpu-hybrid": Workload(SMALL_QWEN3_5, "float32", 2, 64, 32),
    "uniform": Workload(QWEN3_1_7B, "bfloat16", 32, 256, 512),
    "ragged": Workload(QWEN3_1_7B, "bfloat16", 32, 256, 1024, 256),
    "long": Workload(QWEN3_1_7B, "bfloat16", 16, 512, 8192, 2048),
    "hybrid": Workload(QWEN3_5_2B, "bfloat16", 32, 256, 512),
    "sliding": Workload(GEMMA3_1B, "bfloat16", 32, 256, 2048),
}


def write_inputs(workload: Workload, folder: Path, rows: int) -> None:
    """Writes the model folder and the prompts that both trainers read."""
    import jax
    from PIL import Image
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from examples import colours
    from jaxrl.models.decoder import Decoder, random_params
    from jaxrl.weights.folders import write_json
    from jaxrl.weights.saved_model import SavedModel

    model = folder / "model"
    vocab = workload.shape["vocab_size"]
    special, ids = (colours.SPECIAL, colours.IDS) if workload.image_side else (["<pad>", "<eos>"], {"eos_token_id": 1})
    names = [*special, *(f"t{index}" for index in range(len(special), vocab))]
    words = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, unk_token=names[-1]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(special)
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token=names[0], eos_token=names[1]).save_pretrained(model)
    write_json(model / "config.json", workload.shape | ids | {"tie_word_embeddings": True})
    write_json(model / "generation_config.json", {"eos_token_id": workload.stop_ids})
    saved = SavedModel.open(model, weights=False)
    write_weights(model, random_params(Decoder(saved.spec), jax.random.key(0)), workload.dtype)

    rng = random.Random(0)
    lines = [{"prompt": " ".join(rng.choices(names[len(special) :], k=workload.prompt_tokens))} for _ in range(rows)]
    if side := workload.image_side:
        (model / "chat_template.jinja").write_text(colours.TEMPLATE)
        write_json(model / "preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessor"})
        for number, line in enumerate(lines):
            Image.frombytes("RGB", (side, side), rng.randbytes(3 * side**2)).save(file := folder / f"{number}.png")
            line |= {"prompt": [{"role": "user", "content": line["prompt"]}], "image": str(file)}
    (folder / "prompts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_weights(folder: Path, params: Any, dtype: str | None = None, **options: Any) -> None:
    """Writes them beside the `config.json` that they fit."""
    from jaxrl.models.trainable import by_path
    from jaxrl.weights.lazy import LazyTensor
    from jaxrl.weights.loader import in_type
    from jaxrl.weights.mapping import checkpoint_table
    from jaxrl.weights.saved_model import SavedModel
    from jaxrl.weights.tensor_files import write_tensors

    saved = SavedModel.open(folder, weights=False)
    leaves = {path: LazyTensor.of(it) for path, it in by_path(params).items()}
    write_tensors(folder, checkpoint_table(saved.family, saved.spec).export(in_type(leaves, dtype)), **options)


def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [random.Random(hash(tuple(ids))).random() for ids in completion_ids]


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
