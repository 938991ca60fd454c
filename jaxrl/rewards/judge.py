"""Scores with an LLM as the judge: builds its prompts, reads its verdicts, and asks one behind an OpenAI-style API."""

import asyncio
import json
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jaxrl.credentials import secrets_in
from jaxrl.data.replies.readers import after_thought
from jaxrl.data.rows import Row, text_of
from jaxrl.data.vision.media import media_in, without_media
from jaxrl.errors import ConfigError, suggest
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.endpoint import Endpoint, MalformedReply
from jaxrl.rewards.remote import get_nested, jpegs_by_row
from jaxrl.rewards.reward import Reward, RewardBatch, RewardInput
from jaxrl.rewards.rules import SECONDS, Pattern, is_blank

logger = logging.getLogger(__name__)
BREAK = "\N{ZERO WIDTH SPACE}"
# Braces that follow a LaTeX command, as in \boxed{x}, are text.
_FIELD = re.compile(r"\\[a-zA-Z]+\{\w*\}|\{([^\W\d]\w*)\}")
# OpenAI's own word for a reply that ended by itself, and those of servers that imitate its API.
_NATURAL_ENDS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn", "complete")
_NUMBER = r"[-+]?\d{1,15}(?:\.\d+)?"
# The whole of the last line or all that follows its colon, as in "**Score:** 7/10." or "Rating: [[7]]".
_LAST_WORD = rf"(?i)(?:^|[\n:])[ \t*\[]*+({_NUMBER}|yes|no)(?: ?/ ?\d+)?[\s*\].]*+\Z"


class JudgeRequest(NamedTuple):
    text: str
    media_row: int
    """The `id` of the row whose images come before the text, or 0."""


class JudgeReply(NamedTuple):
    text: str
    is_whole: bool
    """False if the reply was cut off. It may then end in any number, so it holds no verdict."""


class Judge(Reward):
    """The base of local and remote judges. A subclass gets replies to `questions`, and passes them to `verdicts`."""

    special_tokens: Collection[str] = ()
    is_multimodal = False
    """Whether the judge is shown a row's media."""

    def __init__(self, config: RewardConfig, key: str, answer_column: str):
        super().__init__(config, key)
        self._answer_column = answer_column
        self._has_warned = False
        self._fields = [name for name in _FIELD.findall(str(config.prompt)) if name]
        self._verdict_pattern = Pattern(config.pattern or _LAST_WORD, key, SECONDS)
        if "completion" not in self._fields:
            raise ConfigError(f"{key}.prompt should have {{completion}} where the response goes.")

    def check(self, row: Row) -> bool:
        known = self._field_values(row, "")
        for name in self._fields:
            if name not in known:
                raise ConfigError(
                    f"{self.key}.prompt has {{{name}}}, but {row.place} has no such column. {suggest(name, known)}"
                )
        return not any(is_blank(known[name]) for name in self._fields if name not in ("prompt", "completion"))

    def questions(self, batch: RewardBatch) -> dict[JudgeRequest, Row]:
        """Returns what to ask, each once, with the row that it is about."""
        asked = ((self._question(episode), episode.row) for episode in batch.episodes)
        return {question: row for question, row in asked if question is not None}

    def verdicts(self, batch: RewardBatch, replies: Mapping[JudgeRequest, JudgeReply]) -> list[float | None]:
        """Returns each episode's score. A question without a reply leaves its completions unscored."""
        scores = {
            question: self._read_verdict(reply.text) if reply.is_whole else None for question, reply in replies.items()
        }
        unread = [replies[question] for question, score in scores.items() if score is None]
        if replies:
            batch.log_metric(f"reward/{self.config.label}/no_verdict", len(unread) / len(replies))
        if unread and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s: %d of %d replies have no verdict, so their completions are not scored. One %s %r. "
                "Ask for a number on the last line, set %s.pattern, or raise %s.max_new_tokens.",
                self.title,
                len(unread),
                len(replies),
                "ends with" if unread[0].is_whole else "was cut off after",
                unread[0].text[-80:],
                self.key,
                self.key,
            )
        return [self._score(episode, scores) for episode in batch.episodes]

    def _score(self, episode: RewardInput, scores: Mapping[JudgeRequest, float | None]) -> float | None:
        if not self.check(episode.row):
            return None
        question = self._question(episode)
        return 0.0 if question is None else scores.get(question)  # A thought that is never closed is not asked about.

    def _question(self, episode: RewardInput) -> JudgeRequest | None:
        """Fills in the judge's prompt. One pass fills all fields, so braces in a value stay as they are."""
        completion = after_thought(episode.response)
        if completion is None or not self.check(episode.row):
            return None
        values = self._field_values(episode.row, completion.strip())

        def fill(field: re.Match[str]) -> str:
            if not field[1]:
                return field[0]
            value = values[field[1]]
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            return as_plain_text(text, self.special_tokens)

        has_media = self.is_multimodal and media_in(episode.row)
        return JudgeRequest(_FIELD.sub(fill, str(self.config.prompt)), id(episode.row) if has_media else 0)

    def _field_values(self, row: Row, completion: str) -> dict[str, Any]:
        row = without_media(row)
        turns = [] if isinstance(row.prompt, str) else row.prompt
        lines = [f"{turn['role']}: {text_of(turn)}" if len(turns) > 1 else text_of(turn) for turn in turns]
        answer = {"answer": row.columns[self._answer_column]} if self._answer_column in row.columns else {}
        return row.columns | answer | {"prompt": "\n\n".join(lines) or row.prompt, "completion": completion}

    def _read_verdict(self, reply: str) -> float | None:
        match = self._verdict_pattern.last_match(after_thought(reply) or "")
        if not match:
            return None
        group = 1 if match.groups() else 0
        verdict = (match[group] or "").strip().lower()
        return float(verdict) if re.fullmatch(_NUMBER, verdict) else {"yes": 1.0, "no": 0.0}.get(verdict)


class RemoteJudge(Judge):
    is_async = True

    def __init__(self, config: RewardConfig, key: str, answer_column: str):
        super().__init__(config, key, answer_column)
        self._endpoint = Endpoint(config, key, "/chat/completions", secrets_in(config.options))
        self.is_multimodal = config.send_images

    async def score_async(self, batch: RewardBatch) -> list[float | None]:
        config = self.config
        questions = self.questions(batch)
        fields = {"model": config.model, "temperature": 0, "max_tokens": config.max_new_tokens} | config.options
        fields = {name: value for name, value in fields.items() if value is not None}
        rows_with_media = (row for question, row in questions.items() if question.media_row)
        jpegs = await asyncio.to_thread(jpegs_by_row, rows_with_media)
        messages = [_message(question.text, jpegs.get(question.media_row, [])) for question in questions]
        requests = [fields | {"messages": [message]} for message in messages]
        outcomes = await self._endpoint.post_all(requests, _read_reply)
        if outcomes:
            refused = self._endpoint.count_refusals(outcomes)
            batch.log_metric(f"reward/{config.label}/refused", refused / len(outcomes))
        replies = {
            question: reply._replace(text=self._endpoint.redacted(reply.text))
            for question, reply in zip(questions, outcomes, strict=True)
            if isinstance(reply, JudgeReply)
        }
        return self.verdicts(batch, replies)


def as_plain_text(text: str, special_tokens: Collection[str]) -> str:
    """Breaks up what a tokenizer would read as a special token, so that a response cannot end its own turn."""
    for token in ("<|", *special_tokens):
        text = text.replace(token, token[0] + BREAK + token[1:])
    return text


def _message(text: str, jpegs: list[str]) -> dict[str, Any]:
    images = [{"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{jpeg}"}} for jpeg in jpegs]
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def _read_reply(request: dict[str, Any], reply: Any) -> JudgeReply:
    message = get_nested(reply, "choices", 0, "message")
    # A model that thinks until its limit, or that refuses, has null content.
    if not (isinstance(message, dict) and isinstance(message.get("content"), str | None)):
        raise MalformedReply("text in choices[0].message.content")
    text = message.get("content") or ""
    if reason := get_nested(reply, "choices", 0, "finish_reason"):
        return JudgeReply(text, is_whole=str(reason).lower() in _NATURAL_ENDS)
    used = get_nested(reply, "usage", "completion_tokens")
    limit = request.get("max_completion_tokens", request.get("max_tokens"))
    reached_limit = isinstance(used, int) and isinstance(limit, int) and used >= limit
    return JudgeReply(text, is_whole=not reached_limit)
