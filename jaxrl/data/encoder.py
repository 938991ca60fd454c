"""Converts between prompts and token ids, exactly as the model's tokenizer and chat template do."""

import copy
import datetime
import functools
import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from jaxrl.data.replies.decoder import ReplyDecoder
from jaxrl.data.rows import Messages, Row, as_messages
from jaxrl.data.template import TODAY, ChatTemplate
from jaxrl.data.tool_calls import name_of
from jaxrl.data.vision.config import VisionConfig
from jaxrl.data.vision.media import media_of, with_media
from jaxrl.data.vision.media_tokens import MediaItems
from jaxrl.data.vision.multimodal import MultimodalProcessor
from jaxrl.errors import ConfigError, DataError, ModelError
from jaxrl.weights.folders import read_json
from jaxrl.weights.saved_model import SavedModel

_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"
_OLDER_TEMPLATE = "chat_template.json"
# A longer text is tokenised a part at a time, where only its start matters.
_LONG_TEXT = 2**16


class TooLongError(DataError):
    """An error for a text so far above the limit that it was not tokenised in full."""

    def __init__(self, place: str, tokens: int):
        super().__init__(f"{place} has about {tokens:,} tokens, far more than the limit.")
        self.tokens = tokens


class PromptEncoder:
    """A model's tokenizer, chat template and image processor, with checks that a prompt suits them."""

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
        date: datetime.date | None = None,
    ):
        """Loads the model's tokenizer and chat template.

        Args:
            chat_template: Whether prompts go through the template; with None they do if the model has one.
            switch: How the user turns the template off, for error messages.
            key: The config section that `template_kwargs` come from, for error messages.
            limit: Images and videos are scaled to fit into prompts of this many tokens.
            date: The day that a template takes for today; by default the one on which the process began.
        """
        self._vision = vision or VisionConfig()
        self.limit = limit
        self._switch = switch
        self.date = date or TODAY
        self._tokenizer = _load_tokenizer(model)
        self._max_tokens: int | None = None
        self._callable_tools: list[str] = []
        self.vocab_size = model.spec.vocab_size
        self._multimodal = model.spec.vision and MultimodalProcessor(
            model, model.spec.vision, self._vision, self.decode_raw
        )
        self.stop_ids = model.stop_ids | _turn_end_ids(model, self._tokenizer) | {self._tokenizer.eos_token_id} - {None}
        """Every id that the configs or the tokenizer declare to end a text, or that the family ends a turn with."""
        self.replies = ReplyDecoder(self._tokenizer, self.stop_ids)
        variables = dict(template_kwargs or {})
        self._template = ChatTemplate(self._tokenizer, variables, self.date, self.replies.format.thought_key)
        if chat_template and not self._tokenizer.chat_template:
            raise ConfigError(f"data.chat_template is true, but {model.folder} has no chat template. Set it to false.")
        for name in self._template.variables:
            if not self._template.reads(name):
                raise ConfigError(
                    f"{key}.chat_template_kwargs.{name} cannot apply: "
                    f"{model.origin} has no chat template that reads it."
                )
        self.is_templated = bool(self._tokenizer.chat_template) and chat_template is not False
        wrapped = self.render(as_messages(_PLACEHOLDER), str(model.folder)) if self.is_templated else ""
        opening, _, closing = wrapped.partition(_PLACEHOLDER)
        self._opening = opening.strip()
        self.closing = closing.strip()
        """What the chat template writes after a user's text, up to where the model's reply begins."""
        added = self._tokenizer.added_tokens_decoder
        self.special_tokens: dict[str, int] = {token.content: id_ for id_, token in added.items() if token.special}
        self.added_tokens: list[str] = [token.content for token in added.values()]
        self._markers = [token for token in self.special_tokens if token in wrapped]

    def with_tools(self, schemas: Sequence[dict[str, Any]]) -> "PromptEncoder":
        """Returns an encoder whose every prompt describes these tools, in the chat template's own words."""
        other = copy.copy(self)
        other._template = self._template.with_variables({"tools": list(schemas)})
        other._callable_tools = list(map(name_of, schemas))
        return other

    def for_row(self, row: Row) -> "PromptEncoder":
        """Returns an encoder whose template is given the row's own tools and variables."""
        if not row.template_kwargs:
            return self
        if self._callable_tools:
            for name in map(name_of, row.template_kwargs.get("tools") or ()):
                if name not in self._callable_tools:
                    raise DataError(
                        f"{row.place} describes the tool {name!r}, which environment.tools lacks. Add it there."
                    )
        other = copy.copy(self)
        other._template = self._template.with_variables(row.template_kwargs)
        return other

    def within(self, tokens: int | None) -> "PromptEncoder":
        """Returns an encoder that raises `TooLongError` rather than tokenise a text of far more tokens."""
        other = copy.copy(self)
        other._max_tokens = tokens
        return other

    def check(self, row: Row) -> None:
        """Refuses a prompt that does not suit the template setting. It is quick enough to run on every row."""
        if not self.is_templated:
            self._check_plain(row)
            return
        if row.system_prompt or row.template_kwargs or not isinstance(row.prompt, str):
            self.check_messages(row, row.messages)
        if not isinstance(row.prompt, str):
            return
        markers = [marker for marker in self._markers if marker in row.prompt]
        if self._opening and self.closing and self._opening in row.prompt and self.closing in row.prompt:
            markers.append(self.closing)
        if markers:
            raise DataError(
                f"{row.place} already holds the chat template's marker {markers[0]!r}, and would be wrapped twice. "
                f"{self._switch} to send text as it is."
            )

    def check_messages(self, row: Row, messages: Messages) -> None:
        """Refuses a conversation of which the template would leave out the tools, a call or a role."""
        self.for_row(row)._template.check(messages, row.place)

    def _check_plain(self, row: Row) -> None:
        """Refuses what needs a chat template where none is used.

        A text that went through a template beforehand passes: it holds its system prompt and its tools already.
        """
        cause = "data.chat_template is false" if self._tokenizer.chat_template else "the model has none"
        if not isinstance(row.prompt, str):
            raise DataError(f"{row.place} holds chat messages, which need a chat template, but {cause}.")
        problem = f"a chat template, but {cause}. Put that into the prompt's text, or leave it out."
        if row.system_prompt and row.system_prompt.strip() not in row.prompt:
            raise DataError(f"{row.place} is given a system_prompt, which needs {problem}")
        if any(name_of(tool) not in row.prompt for tool in row.template_kwargs.get("tools") or ()):
            raise DataError(f"{row.place} has tools, which need {problem}")

    @property
    def is_multimodal(self) -> bool:
        """Whether the model reads images and videos."""
        return self._multimodal is not None

    @property
    def end_ids(self) -> list[int]:
        """The id to end a text with, in a list that is empty if the model has none."""
        eos_id = self._tokenizer.eos_token_id
        return sorted(self.stop_ids)[:1] if eos_id is None else [eos_id]

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    @property
    def backend_tokenizer(self) -> Tokenizer:
        """The tokenizer of the `tokenizers` library, which decodes a token at a time."""
        return self._tokenizer.backend_tokenizer

    @property
    def knows_thinking(self) -> bool:
        """Whether the chat template sets a reply's thought apart, in `<think>` tags or the family's own markers."""
        markers = ("think>", *self.replies.format.markers[:1])
        return any(marker in str(self._tokenizer.chat_template) for marker in markers)

    def takes_variable(self, name: str) -> bool:
        """Returns whether a row can pass the chat template a variable of this name, which it then reads."""
        return self._template.reads(name) and name in self._template.with_variables({name: None}).variables

    def encode(self, row: Row) -> list[int]:
        if row.messages[-1]["role"] == "assistant":
            raise DataError(f"{row.place} ends with the assistant's turn, which is the model's to write. Leave it out.")
        row, media = self.expand_media(row)
        ids, _ = self.expand(self._prompt_ids(row), media, row.place)
        return ids

    def encode_with_media(self, row: Row, media: Sequence[MediaItems]) -> list[int]:
        """Encodes a row with the `media` of another, so that the vision tower reads them once for both."""
        if self._multimodal:
            row, _ = self._multimodal.insert_placeholders(row, as_parts=self._writes_placeholders)
        ids, _ = self.expand(self._prompt_ids(row), media, row.place)
        return ids

    def _prompt_ids(self, row: Row) -> list[int]:
        text = self.for_row(row).render(row.messages, row.place) if self.is_templated else str(row.prompt)
        ids, _ = self.tokenise(text, row.place, templated=self.is_templated)
        return ids

    def expand_media(self, row: Row) -> tuple[Row, list[MediaItems]]:
        """Returns the row with placeholders for its images and videos, and the media that each one stands for."""
        if self._multimodal:
            row, sources = self._multimodal.insert_placeholders(row, as_parts=self._writes_placeholders)
            if not sources:
                return row, []
            return row, self._multimodal.media_items(row, sources, self._prompt_ids(row), self.limit)
        if media_of(with_media(row, self._vision, markers={})):
            raise DataError(
                f"{row.place} has an image or a video, but the model reads only text. If a column only looks like one "
                "of images or videos, set vision.image_columns: [] or vision.video_columns: []."
            )
        return row, []

    def expand(self, ids: list[int], media: Sequence[MediaItems], place: str) -> tuple[list[int], Any]:
        """Repeats each placeholder for every token of its image or video. Also returns each id's number of repeats."""
        return self._multimodal.expand(ids, media, place) if self._multimodal else (ids, 1)

    def with_decoded_images(self, row: Row) -> Row:
        """Returns the row as rewards get it, with PIL images in its image columns."""
        return self._multimodal.with_decoded_images(row) if self._multimodal else row

    @functools.cached_property
    def _writes_placeholders(self) -> bool:
        """Whether the chat template knows what to do with an image among a message's parts."""
        probe = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _PLACEHOLDER}]}]
        try:
            text = self.render(probe, "") if self.is_templated else ""
            return bool(self._multimodal and self._multimodal.placeholders["image"] in text)
        except DataError:
            return False

    def tokenise(self, text: str, place: str, *, templated: bool) -> tuple[list[int], list[int]]:
        """Returns the ids, and where in the text each token ends."""
        if self._max_tokens:
            start = self.start_of(text, self._max_tokens)
            if start != text:
                raise TooLongError(place, self._count(start) * len(text) // len(start))
        # A chat template writes its own special tokens, also if it was applied beforehand.
        has_special = templated or text.startswith(self._tokenizer.bos_token or ())
        tokens = self._tokenizer(text, add_special_tokens=not has_special, return_offsets_mapping=True, verbose=False)
        ids = tokens["input_ids"]
        if not ids:
            raise DataError(f"{place} has a text of no tokens.")
        if max(ids) >= self.vocab_size:
            raise ModelError(
                f"{place} has token id {max(ids)}, but the model knows {self.vocab_size} ids. "
                "Its tokenizer does not belong to it."
            )
        return ids, [end for _, end in tokens["offset_mapping"]]

    def start_of(self, text: str, tokens: int) -> str:
        """Returns the text or, of a very long one, a start whose first `tokens` tokens are those of the whole."""
        length = _LONG_TEXT
        # The cut may change the tokens just before it, so it is made far beyond those that matter.
        while length < len(text) and self._count(text[:length]) < 2 * tokens + 64:
            length *= 4
        return text[:length]

    def _count(self, text: str) -> int:
        return len(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def completion_ids(self, text: str, place: str) -> list[int]:
        return self.tokenise(text, place, templated=True)[0] if self._tokenizer.tokenize(text) else []

    def decode(self, completions: Sequence[list[int]], other_stops: Collection[int] = ()) -> list[str]:
        """Returns each completion's text, without special tokens or the stop token that ended it.

        A thought that the family marks in its own way is put into `<think>` tags.
        """
        stops = self.stop_ids.union(other_stops)
        without_stop = [ids[:-1] if ids and ids[-1] in stops else ids for ids in completions]
        if self.replies.markers:
            return [self.replies.read(ids).text for ids in without_stop]
        return [self._tokenizer.decode(ids, skip_special_tokens=True) for ids in without_stop]

    def token_ends(self, ids: Sequence[int]) -> list[int]:
        """Returns the length of the decoded text after each token. A character counts once it is whole."""
        replies = self.replies
        texts = self.token_texts(ids, special=bool(replies.markers))
        reader = replies.reader()
        for index, id_ in enumerate(ids if replies.markers else ()):
            read = reader.marker if id_ in replies.markers else reader.text
            texts[index] = read("" if id_ in replies.hidden_ids else texts[index])
        return list(itertools.accumulate(map(len, texts)))

    def token_texts(self, ids: Sequence[int], *, special: bool = True) -> list[str]:
        """Returns what each token adds to the text. A character belongs to the token that makes it whole."""
        stream = DecodeStream(skip_special_tokens=not special)
        backend = self._tokenizer.backend_tokenizer
        texts = []
        for id_ in ids:
            try:
                texts.append(stream.step(backend, id_) or "")
            except Exception:  # noqa: BLE001 (the library's own type, for a stray byte that spoils the text before it)
                stream = DecodeStream(skip_special_tokens=not special)
                texts.append(self._tokenizer.decode([id_], skip_special_tokens=not special))
        return texts

    def decode_raw(self, ids: Sequence[int]) -> str:
        """Returns the text of every token, special ones too."""
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def render(self, messages: Messages, place: str, *, open_turn: bool = True) -> str:
        text = self._template.render(messages, place, open_turn=open_turn)
        # ERNIE's template writes these, for its processor to replace.
        if self._multimodal:
            for kind, placeholder in self._multimodal.placeholders.items():
                text = text.replace(f"<|{kind}@placeholder|>", placeholder)
        return text


def _turn_end_ids(model: SavedModel, tokenizer: Any) -> set[int]:
    """Returns the ids of those of the family's `turn_ends` that the chat template writes."""
    written = [token for token in model.family.turn_ends if token in str(tokenizer.chat_template)]
    return {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.content in written}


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
        # Where mistral-common is installed, transformers would prefer its tokenizer, which has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        raise ModelError(f"Cannot load tokenizer.json or tokenizer_config.json in {model.folder}: {error}") from error
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer
