"""Between prompts and token ids, exactly as the model's tokenizer and chat template have it."""

import copy
import functools
import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jinja2
from tokenizers.decoders import DecodeStream

from jaxrl.data.rows import Messages, Row, as_messages, text_of
from jaxrl.data.vision.config import VisionConfig
from jaxrl.data.vision.illustrator import Illustrator
from jaxrl.data.vision.media import media_of, with_media
from jaxrl.data.vision.pictures import Picture
from jaxrl.errors import ConfigError, DataError, ModelError, suggest
from jaxrl.weights.folders import read_json
from jaxrl.weights.saved_model import SavedModel

_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"
_OLDER_TEMPLATE = "chat_template.json"
_ROLES = ("system", "user", "assistant", "tool")


class Encoder:
    def __init__(
        self,
        model: SavedModel,
        chat_template: bool | None,
        switch: str = "Set data.chat_template: false",
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        key: str = "data",
        vision: VisionConfig | None = None,
        limit: int | None = None,
    ):
        """`switch` tells the user how to turn the template off, and `key` is the section that has the kwargs.

        Pictures are fitted into prompts of `limit` tokens.
        """
        self._vision, self._limit = vision or VisionConfig(), limit
        self._switch, self._template_kwargs = switch, dict(template_kwargs or {})
        self._tokenizer = _load_tokenizer(model)
        self._vocab_size = model.spec.vocab_size
        self._illustrator = model.spec.vision and Illustrator(model, model.spec.vision, self._vision, self.spell)
        self.stop_ids = model.stop_ids | {self._tokenizer.eos_token_id} - {None}
        """Every id that `config.json`, the generation config or the tokenizer declares to end a text."""
        if chat_template and not self._tokenizer.chat_template:
            raise ConfigError(f"data.chat_template is true, but {model.folder} has no chat template. Set it to false.")
        for name in self._template_kwargs:
            if not re.search(rf"\b{re.escape(name)}\b", str(self._tokenizer.chat_template or "")):
                raise ConfigError(
                    f"{key}.chat_template_kwargs.{name} cannot apply: "
                    f"{model.origin} has no chat template that reads it."
                )
        self.is_templated = bool(self._tokenizer.chat_template) and chat_template is not False
        wrapped = self.render(as_messages(_PLACEHOLDER), str(model.folder)) if self.is_templated else ""
        self._opening, _, self.closing = (part.strip() for part in wrapped.partition(_PLACEHOLDER))
        added = self._tokenizer.added_tokens_decoder
        self.special_tokens: dict[str, int] = {token.content: id_ for id_, token in added.items() if token.special}
        self.added_tokens: list[str] = [token.content for token in added.values()]
        self._markers = [token for token in self.special_tokens if token in wrapped]

    def with_tools(self, schemas: Sequence[dict[str, Any]]) -> "Encoder":
        """Returns an encoder whose every prompt describes these tools, in the chat template's own words."""
        other = copy.copy(self)
        other._template_kwargs = self._template_kwargs | {"tools": list(schemas)}
        return other

    def check(self, row: Row) -> None:
        """Refuses a prompt that does not suit the template setting. It is quick enough to run on every row."""
        if row.system_prompt and not self.is_templated:
            raise DataError(f"{row.place} is given a system_prompt, which needs a chat template; the model has none.")
        if not isinstance(row.prompt, str):
            if not self.is_templated:
                cause = "data.chat_template is false" if self._tokenizer.chat_template else "the model has none"
                raise DataError(f"{row.place} holds chat messages, which need a chat template, but {cause}.")
            # Some templates pass over a role that they do not know, and with it the question.
            for message in (message for message in row.prompt if message["role"] not in _ROLES):
                if text_of(message).strip() not in self.render(row.prompt, row.place):
                    raise DataError(
                        f"{row.place} has the role {message['role']!r}, which the model's chat template leaves out. "
                        f"{suggest(message['role'], _ROLES)}"
                    )
            return
        found = [marker for marker in self._markers if marker in row.prompt]
        if self._opening and self.closing and self._opening in row.prompt and self.closing in row.prompt:
            found.append(self.closing)
        if found:
            raise DataError(
                f"{row.place} already holds the chat template's marker {found[0]!r}, and would be wrapped twice. "
                f"{self._switch} to send text as it is."
            )

    @property
    def sees(self) -> bool:
        return self._illustrator is not None

    @property
    def end_ids(self) -> list[int]:
        """The token to end a text with, if there is one."""
        own = self._tokenizer.eos_token_id
        return sorted(self.stop_ids)[:1] if own is None else [own]

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def encode(self, row: Row) -> list[int]:
        row, pictures = self.illustrate(row)
        return self.expand(self._prompt_ids(row), pictures, row.place)[0]

    def encode_around(self, row: Row, pictures: Sequence[Picture]) -> list[int]:
        """For a row whose pictures are known from another, so that the tower reads them once for both."""
        row = self._illustrator.place(row, as_parts=self._writes_placeholders)[0] if self._illustrator else row
        return self.expand(self._prompt_ids(row), pictures, row.place)[0]

    def _prompt_ids(self, row: Row) -> list[int]:
        text = self.render(row.messages, row.place) if self.is_templated else str(row.prompt)
        return self.tokenise(text, row.place, templated=self.is_templated)[0]

    def illustrate(self, row: Row) -> tuple[Row, list[Picture]]:
        """Returns the row with one placeholder for each of its pictures, and those pictures."""
        if self._illustrator:
            row, media = self._illustrator.place(row, as_parts=self._writes_placeholders)
            return row, self._illustrator.pictures(row, media, self._prompt_ids(row), self._limit) if media else []
        if media_of(with_media(row, self._vision, markers={})):
            raise DataError(
                f"{row.place} has a picture, but the model reads only text. If a column only looks like one of "
                "pictures, set vision.image_columns: [] or vision.video_columns: []."
            )
        return row, []

    def expand(self, ids: list[int], pictures: Sequence[Picture], place: str) -> tuple[list[int], Any]:
        """Repeats each placeholder for every token of its picture. Also returns how often each id now stands."""
        return self._illustrator.expand(ids, pictures, place) if self._illustrator else (ids, 1)

    def shown(self, row: Row) -> Row:
        """Returns the row as rewards get it."""
        return self._illustrator.shown(row) if self._illustrator else row

    @functools.cached_property
    def _writes_placeholders(self) -> bool:
        """Whether the chat template knows what to do with an image among a message's parts."""
        probe = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _PLACEHOLDER}]}]
        try:
            text = self.render(probe, "") if self.is_templated else ""
            return bool(self._illustrator and self._illustrator.placeholders["image"] in text)
        except DataError:
            return False

    def tokenise(self, text: str, place: str, *, templated: bool) -> tuple[list[int], list[int]]:
        """Returns the ids, and where in the text each token ends."""
        # A template writes its own special tokens, and so has one that was applied beforehand.
        has_special = templated or text.startswith(self._tokenizer.bos_token or ())
        tokens = self._tokenizer(text, add_special_tokens=not has_special, return_offsets_mapping=True, verbose=False)
        ids = tokens["input_ids"]
        if not ids:
            raise DataError(f"{place} has a text of no tokens.")
        if max(ids) >= self._vocab_size:
            raise ModelError(
                f"{place} has token id {max(ids)}, but the model knows {self._vocab_size} ids. "
                "Its tokenizer does not belong to it."
            )
        return ids, [end for _, end in tokens["offset_mapping"]]

    def completion_ids(self, text: str, place: str) -> list[int]:
        return self.tokenise(text, place, templated=True)[0] if self._tokenizer.tokenize(text) else []

    def decode(self, completions: Sequence[list[int]], other_stops: Collection[int] = ()) -> list[str]:
        """Returns each completion's text, without special tokens or the stop token that ended it."""
        stops = self.stop_ids.union(other_stops)
        spoken = [ids[:-1] if ids and ids[-1] in stops else ids for ids in completions]
        return [self._tokenizer.decode(ids, skip_special_tokens=True) for ids in spoken]

    def token_ends(self, ids: Sequence[int]) -> list[int]:
        """Returns the length of the decoded text after each token. A character counts once it is whole."""
        return list(itertools.accumulate(map(len, self.spell_each(ids, special=False))))

    def spell_each(self, ids: Sequence[int], *, special: bool = True) -> list[str]:
        """Returns what each token adds to the text. A character belongs to the token that makes it whole."""
        stream, backend = DecodeStream(skip_special_tokens=not special), self._tokenizer.backend_tokenizer
        texts = []
        for id_ in ids:
            try:
                texts.append(stream.step(backend, id_) or "")
            except Exception:  # noqa: BLE001 (the library's own type, for a stray byte that spoils the text before it)
                stream = DecodeStream(skip_special_tokens=not special)
                texts.append(self._tokenizer.decode([id_], skip_special_tokens=not special))
        return texts

    def spell(self, ids: Sequence[int]) -> str:
        """Returns the text of every token, special ones too."""
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def render(self, messages: Messages, place: str, *, open_turn: bool = True) -> str:
        if not self._tokenizer.chat_template:
            raise DataError(f"{place} holds chat messages, which need a chat template, but the model has none.")
        try:
            text = self._tokenizer.apply_chat_template(
                list(map(_joined, messages)), tokenize=False, add_generation_prompt=open_turn, **self._template_kwargs
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise DataError(f"{place}: the model's chat template failed: {error}") from None
        # ERNIE's template writes these, for its processor to replace.
        for kind, placeholder in self._illustrator.placeholders.items() if self._illustrator else ():
            text = text.replace(f"<|{kind}@placeholder|>", placeholder)
        return text


def _joined(message: dict[str, Any]) -> dict[str, Any]:
    """Joins parts that are all text. Given a list, a text model's template fails, or leaves the message out."""
    content = message.get("content")
    is_all_text = isinstance(content, list) and all(part["type"] == "text" for part in content)
    return message | {"content": text_of(message)} if is_all_text else message


def _load_tokenizer(model: SavedModel) -> Any:
    # Given no files, transformers would make up an empty tokenizer.
    if not model.has_tokenizer:
        raise ModelError(f"{model.folder} has no tokenizer.json. Save the model's tokenizer there.")
    # On import, transformers would advise installing PyTorch, which jaxrl does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer

    # Processors used to keep their template, the one that knows of images, in a file that tokenizers do not read.
    is_older = model.spec.vision and [file.name for file in model.folder.glob("chat_template.*")] == [_OLDER_TEMPLATE]
    template = read_json(model.folder / _OLDER_TEMPLATE).get("chat_template") if is_older else None
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        raise ModelError(f"Cannot load tokenizer.json or tokenizer_config.json in {model.folder}: {error}") from error
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer
