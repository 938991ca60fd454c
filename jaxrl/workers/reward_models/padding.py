"""Gives a reward model in training a pad token. transformers finds the token to score by it, and needs it to batch."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from jaxrl.data.encoder import PromptEncoder
from jaxrl.weights.saved_model import SavedModel

_TOKENIZER_FILES = (Path("tokenizer_config.json"), Path("special_tokens_map.json"))


def pad_id_of(saved: SavedModel, encoder: PromptEncoder) -> int | None:
    """Returns the id that the tokenizer pads with or, if it has none, that of the end of a text."""
    for file in _TOKENIZER_FILES:
        token = _read(saved, file).get("pad_token")
        text = token.get("content") if isinstance(token, dict) else token
        pad_id = encoder.backend_tokenizer.token_to_id(text) if text else None
        if pad_id is not None and pad_id < encoder.vocab_size:
            return pad_id
    return next(iter(encoder.end_ids), None)


def with_padding(saved: SavedModel, encoder: PromptEncoder) -> SavedModel:
    """Returns the model with that pad token in both its config and its tokenizer's files."""
    pad_id = pad_id_of(saved, encoder)
    if pad_id is None:
        return saved
    config: dict[str, Any] = saved.config | {"pad_token_id": pad_id}
    if config.get("text_config"):
        config["text_config"] = config["text_config"] | {"pad_token_id": pad_id}
    token = {"pad_token": encoder.backend_tokenizer.id_to_token(pad_id)}
    files = {_TOKENIZER_FILES[0], *saved.side_files.keys() & _TOKENIZER_FILES}
    changed = {file: json.dumps(_read(saved, file) | token, indent=2).encode() for file in files}
    return dataclasses.replace(saved, config=config, side_files=saved.side_files | changed)


def _read(saved: SavedModel, file: Path) -> dict[str, Any]:
    return json.loads(saved.side_files.get(file, b"{}"))
