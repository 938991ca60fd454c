"""Applies a model's chat template, and checks that it leaves nothing of a conversation out."""

import dataclasses
import datetime
import functools
import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

import jinja2

from jaxrl.data.replies.formats import THOUGHT_KEYS
from jaxrl.data.rows import Messages, as_messages, text_of
from jaxrl.data.tool_calls import calls_in, with_function
from jaxrl.errors import DataError, suggest

TODAY = datetime.date.today()
"""The day on which the process began. It stays past midnight, so that one prompt is never written in two ways."""
_ROLES = ("system", "user", "assistant", "tool")
_DATE_LETTERS = "aAbBcCdDeFfgGhHIjklmMprRSTuUVwWxXyYzZ"
_MARK = "jaxrl_mark"


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    variables: Mapping[str, Any]
    date: datetime.date
    thought_key: str | None = None
    """Where the template looks for a thought, which a message may have under any of the usual keys."""
    _checked_shapes: set[int] = dataclasses.field(default_factory=set)
    """A hash of each shape of conversation that the template was found to write in full."""

    def reads(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", str(self.tokenizer.chat_template or "")))

    def with_variables(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        """Returns a copy with more variables, but for those that would steer the tokenizer instead of the template."""
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        reserved = {"messages", *parameters} - {"tools", "documents"}
        added = {name: value for name, value in variables.items() if name not in reserved}
        return dataclasses.replace(self, variables={**self.variables, **added})

    def render(self, messages: Messages, place: str, *, open_turn: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise DataError(f"{place} holds chat messages, which need a chat template, but the model has none.")
        prepared = [self._with_thought(_prepared(message, place)) for message in messages]
        try:
            try:
                return self._apply(prepared, open_turn)
            except TypeError:  # DeepSeek's templates join a call's arguments to a text.
                return self._apply(list(map(_with_arguments_as_text, prepared)), open_turn)
        except (jinja2.TemplateError, TypeError) as error:
            raise DataError(f"{place}: the model's chat template failed: {error}") from None

    def check(self, messages: Messages, place: str) -> None:
        """Refuses tools, calls and roles that the template leaves out. It tries each shape of conversation once."""
        prepared = [_prepared(message, place) for message in messages]
        turns = [(message["role"], len(message.get("tool_calls", ()))) for message in prepared]
        shape = hash((bool(self.variables.get("tools")), *turns))
        if shape in self._checked_shapes:
            return
        self._check_tools(place)
        marked, problems = _marked(prepared)
        text = self.render(marked, place, open_turn=False) if problems else ""
        for mark, problem in problems.items():
            if mark not in text:
                raise DataError(f"{place} has {problem}")
        self._checked_shapes.add(shape)

    def _with_thought(self, message: dict[str, Any]) -> dict[str, Any]:
        thought = next(filter(None, map(message.get, THOUGHT_KEYS)), None)
        return message | {self.thought_key: thought} if self.thought_key and thought else message

    def _check_tools(self, place: str) -> None:
        without_tools = self.with_variables({"tools": None})
        probe = as_messages(_MARK)
        if self.variables.get("tools") and self.render(probe, place) == without_tools.render(probe, place):
            raise DataError(
                f"{place} has tools, which the model's chat template leaves out. "
                "Use a model that was trained to call tools, or describe them in the prompt and rename the column."
            )

    def _apply(self, messages: Messages, open_turn: bool) -> str:
        source = self.tokenizer.get_chat_template(tools=self.variables.get("tools"))
        if "strftime_now" in source:
            source = _fixed_date_macro(self.date) + source
        options = {"chat_template": source, "tokenize": False, "add_generation_prompt": open_turn}
        return self.tokenizer.apply_chat_template(messages, **options | dict(self.variables))


@functools.cache
def _fixed_date_macro(date: datetime.date) -> str:
    """Returns a macro that takes the place of transformers' `strftime_now`, since no function can be passed in."""
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in _DATE_LETTERS]
    filters = "".join(f" | replace('{code}', {json.dumps(date.strftime(code))})" for code in codes)
    body = (
        f"{{% for part in format.split('%%') %}}{{{{ part{filters} }}}}{{{{ '' if loop.last else '%' }}}}{{% endfor %}}"
    )
    return f"{{% macro strftime_now(format) %}}{body}{{% endmacro %}}\n"


def _prepared(message: dict[str, Any], place: str) -> dict[str, Any]:
    """Returns a message in the form that templates take.

    Parts that are all text are joined: given a list, a text model's template fails, or leaves the message out.
    """
    prepared = {key: value for key, value in message.items() if key not in ("tool_calls", "function_call")}
    content = message.get("content")
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        prepared["content"] = text_of(message)
    if calls := calls_in(message, place):
        # Several templates would fail on a content of None, or print the word.
        prepared |= {"content": prepared.get("content") or "", "tool_calls": calls}
    return prepared


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    calls = [
        with_function(call, arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False))
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _marked(messages: Messages) -> tuple[Messages, dict[str, str]]:
    """Puts a mark on each thing that a template may not know. Also returns, by mark, what to say if it is lost."""
    problems: dict[str, str] = {}

    def mark(what: str, advice: str) -> str:
        name = f"{_MARK}_{len(problems)}_"
        problems[name] = f"{what}, which the model's chat template leaves out. {advice}"
        return name

    def marked(message: dict[str, Any]) -> dict[str, Any]:
        role = message["role"]
        advice = "Use a model whose template writes it, or put it into a message's text."
        content = text_of(message)  # Images and videos have no placeholders yet.
        if role not in ("user", "assistant"):
            content = mark(f"the role {role!r}", advice if role in _ROLES else suggest(role, _ROLES))
        calls = [with_function(call, name=mark("a tool call", advice)) for call in message.get("tool_calls", ())]
        return message | {"content": content} | ({"tool_calls": calls} if calls else {})

    return list(map(marked, messages)), problems
