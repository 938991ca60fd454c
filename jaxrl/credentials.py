"""Finds keys, tokens and passwords in settings and in text, so that nothing that a run writes holds one.

A stored config has `${NAME}` in a secret's place, which is read from the environment when that config is loaded.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxrl.errors import ConfigError

HIDDEN = "(hidden)"
_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_SECRET_NAME = re.compile(
    r"(?i)(?:keys?|token|secrets?|passwords?|passwd|pwd|pass|passphrase|passcode|credentials?|auth|authorization"
    r"|cookies?|bearer|sig|signature|(?:api|access|auth)[_-]?tokens|(?:^|[_.-])(?:pat|jwt|pin|pw))"
    r"(?:[_-]?(?:\d+|value|pem))?$"
)
_HARMLESS_NAME = re.compile(
    r"(?i)(?:^|[_.-])(?:(?:answer|prompt|question|input|output|label|text|column|sort|primary|cache|reward)_?keys?"
    r"|(?:bos|eos|pad|unk|sep|cls|mask|stop|start|end|think|image|per|max|min)_?token"
    r"|(?:mon|don|tur|hoc|hot)keys?|(?:by|com|first_|second_|multi_?)pass)(?:_?\d+)?$"
)
_VALUE = r"""(?:\$\{\w+\}|[^\s&;#'"]+)"""
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:@]*:)?(?P<secret>[^/\s]+)(?=@)")
_PARAMETER = re.compile(rf"(?:(?<=[?&;,#\s])|^)(?P<name>[\w.-]{{1,64}})=(?P<secret>{_VALUE})")
_WEBHOOK_PATH = re.compile(
    r"(?:hooks\.slack\.com/services/|discord\.com/api/webhooks/|api\.telegram\.org/bot)"
    r"(?P<secret>\$\{\w+\}|\d+:[\w-]+|[\w/-]+)"
)
_WEBHOOK_CODE = re.compile(rf"[?&]code=(?P<secret>{_VALUE})")
_AUTHORIZATION = re.compile(rf"(?:\bBearer |(?i:authorization: ?(?:bearer|basic|token) ))(?P<secret>{_VALUE})")
_HEADER = re.compile(rf"(?<![\w-])(?P<name>(?:\w+-){{1,5}}(?i:key|token|secret)): ?(?P<secret>{_VALUE})")
_FLAG = re.compile(rf"(?<!\S)(?P<name>--[\w-]{{1,64}}) (?!-)(?P<secret>{_VALUE})")
# As in JSON text, or a database's connection string.
_QUOTED = re.compile(r"""(?<![\w-])(?P<name>[\w-]{1,64})(?:["']: ?|=)(["'])(?P<secret>(?:(?!\2).)+)(?=\2)""")
_KNOWN_FORM = re.compile(
    r"(?<![\w-])(?P<secret>(?:sk-|gsk_|xai-|hf_|gh[pos]_|github_pat_|glpat-|AIza|xox[bp]-)[\w-]{16,}"
    r"|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+|\$\{JAXRL_\w+\})"
)
_IN_ADDRESSES = (_LOGIN, _PARAMETER, _WEBHOOK_CODE, _WEBHOOK_PATH)
_IN_OPTIONS = (*_IN_ADDRESSES, _AUTHORIZATION, _HEADER, _FLAG, _QUOTED, _KNOWN_FORM)
# A shorter text could equal an unrelated variable by chance, and a shorter number is a count or a setting.
_SHORTEST_DISTINCTIVE = 8
_QUERY = re.compile(r"(://[^\s?]+\?)\S+")


class _Secret(NamedTuple):
    key: str
    """Dotted, with a number after `#` from the second secret in one text on."""
    value: str
    is_labelled: bool = True
    """Whether its place shows it to be one. Elsewhere `${NAME}` may be a user's own text."""


_Replace = Callable[[_Secret], str]


def as_stored(settings: Any) -> Any:
    """Names each secret by the environment variable that holds it, or else by one that is made from its key."""
    variables = {
        value: name
        for name, value in sorted(os.environ.items(), reverse=True)
        if name.isidentifier() and (len(value) >= _SHORTEST_DISTINCTIVE or _is_secret_name(name))
    }

    def refer(secret: _Secret) -> str:
        own_name = "JAXRL_" + re.sub(r"[^A-Z0-9]", "_", secret.key.upper())
        name = variables.get(secret.value, own_name) if secret.is_labelled else own_name
        return secret.value if _REFERENCE.fullmatch(secret.value) else f"${{{name}}}"

    return _replaced(settings, "", refer)


def with_secrets(settings: Any) -> Any:
    """The inverse of `as_stored`."""

    def look_up(secret: _Secret) -> str:
        if not (reference := _REFERENCE.fullmatch(secret.value)):
            return secret.value
        if reference[1] not in os.environ:
            key = secret.key.partition("#")[0]
            raise ConfigError(
                f"{key} is a secret, which is to come from the environment variable {reference[1]}, but that is not "
                f"set. Set it, or give {key} in the command."
            )
        return os.environ[reference[1]]

    return _replaced(settings, "", look_up)


def without_secrets(settings: Any) -> Any:
    """Returns what stays the same when a secret changes, or comes from elsewhere."""
    return _replaced(settings, "", lambda _: HIDDEN)


def secrets_in(options: Any) -> list[str]:
    found: list[str] = []

    def note(secret: _Secret) -> str:
        # A server that quotes "Bearer abc" may leave out the first word.
        found.extend({secret.value, re.sub(r"(?i)^(?:bearer|basic|token) ", "", secret.value)})
        return secret.value

    _replaced(options, "options", note)
    return found


def without_known(text: str, secrets: Iterable[str]) -> str:
    # A very short one would be found all over an ordinary text.
    for secret in sorted((secret for secret in secrets if len(secret) > 3), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def scrubbed(message: str, secrets: Iterable[str] = ()) -> str:
    """Hides these secrets in an error's message, and whatever else has the look of one."""
    return _replaced(without_known(message, secrets), "options", lambda _: HIDDEN)


def for_sharing(value: Any) -> Any:
    """A report or a logger's page is made to be passed on, so it also loses the whole query of any address."""

    def without_queries(item: Any) -> Any:
        if isinstance(item, dict):
            return {str(key): without_queries(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(without_queries, item))
        return _QUERY.sub(rf"\1{HIDDEN}", item) if isinstance(item, str) else item

    return without_queries(_replaced(value, "options", lambda _: HIDDEN))


def _replaced(value: Any, key: str, replace: _Replace, label: object = None) -> Any:
    """Only `options` hold what jaxrl does not know. Elsewhere a text may be a prompt, so only addresses count.

    `label` is a name that stands beside the value, as a header's or a flag's does.
    """
    if isinstance(value, dict):
        labels = {"value": value.get("name")}
        return {
            name: _replaced(item, f"{key}.{name}".lstrip("."), replace, labels.get(name))
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_replaced(item, f"{key}.{at}", replace, _label_before(value, at)) for at, item in enumerate(value)]
    _, is_option, option = f".{key}".partition(".options")
    names = [*option.split("."), str(label)] if is_option else []
    if any(map(_is_secret_name, names)) and _may_be_secret(value, option):
        return replace(_Secret(key, str(value)))
    if not isinstance(value, str) or not (is_option or "://" in value):
        return value
    return _replaced_in_text(value, key, replace, is_option=bool(is_option))


def _label_before(items: Sequence[Any], place: int) -> str | None:
    """Returns the name in `[--api-key, ...]`, or in a pair such as `[X-Api-Key, ...]`."""
    previous = str(items[place - 1]) if place else ""
    is_header = len(items) == 2 and re.fullmatch(r"(?i)authorization|\w+(?:-\w+)+", previous)
    return previous if is_header or re.fullmatch(r"--[\w-]+", previous) else None


def _may_be_secret(value: Any, option: str) -> bool:
    if isinstance(value, int):  # A password may be a PIN, but a key or a token is long.
        shortest = _SHORTEST_DISTINCTIVE if re.search(r"(?i)(keys?|token)$", option) else 4
        return value >= 10 ** (shortest - 1)
    return isinstance(value, str) and bool(value)


def _replaced_in_text(text: str, key: str, replace: _Replace, *, is_option: bool) -> str:
    numbers = itertools.count(1)
    for pattern in _IN_OPTIONS if is_option else _IN_ADDRESSES:
        done = ""
        end = 0
        for match in _secret_matches(pattern, text):
            number = next(numbers)
            secret = _Secret(key if number == 1 else f"{key}#{number}", match["secret"], pattern is not _KNOWN_FORM)
            done += text[end : match.start("secret")] + replace(secret)
            end = match.end()
        text = done + text[end:]
    return text


def _secret_matches(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """A harmless name's value is searched too, as in `--url=https://host?token=abc`."""
    position = 0
    while match := pattern.search(text, position):
        name = match.groupdict().get("name")
        if name and not _is_secret_name(name):
            position = match.start("secret")
        else:
            position = match.end()
            yield match


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)
