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
_WHOLE_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(://[^\s?]+\?)\S+")


class _Secret(NamedTuple):
    key: str
    """The dotted config key. From the second secret in one text on, it ends in `#` and a number."""
    value: str
    is_labelled: bool = True
    """Whether its name or position shows it to be a secret. Elsewhere `${NAME}` may be a user's own text."""


_Replace = Callable[[_Secret], str]


def as_stored(settings: Any) -> Any:
    """Replaces each secret with `${NAME}`: the environment variable that holds it, or else a name made from its key."""
    variables = {
        value: name
        for name, value in sorted(os.environ.items(), reverse=True)
        if name.isidentifier() and (len(value) >= _SHORTEST_DISTINCTIVE or _is_secret_name(name))
    }

    def refer(secret: _Secret) -> str:
        default_name = "JAXRL_" + re.sub(r"[^A-Z0-9]", "_", secret.key.upper())
        name = variables.get(secret.value, default_name) if secret.is_labelled else default_name
        return secret.value if _REFERENCE.fullmatch(secret.value) else f"${{{name}}}"

    return _replace_secrets(settings, "", refer)


def with_secrets(settings: Any) -> Any:
    """Replaces each `${NAME}` in a secret's place with that variable's value. It is the inverse of `as_stored`."""

    def look_up(secret: _Secret) -> str:
        reference = _REFERENCE.fullmatch(secret.value)
        if not reference:
            return secret.value
        if reference[1] not in os.environ:
            key = secret.key.partition("#")[0]
            raise ConfigError(
                f"{key} is a secret, which is to come from the environment variable {reference[1]}, but that is not "
                f"set. Set it, or give {key} in the command."
            )
        return os.environ[reference[1]]

    return _replace_secrets(settings, "", look_up)


def without_secrets(settings: Any) -> Any:
    """Hides every secret, so that settings stay equal when a secret changes or comes from elsewhere."""
    return _replace_secrets(settings, "", lambda _: HIDDEN)


def secrets_in(options: Any) -> list[str]:
    """Returns the secret values in an `options` mapping."""
    secrets: list[str] = []

    def collect(secret: _Secret) -> str:
        # A server that quotes "Bearer abc" may leave out the first word.
        secrets.extend({secret.value, re.sub(r"(?i)^(?:bearer|basic|token) ", "", secret.value)})
        return secret.value

    _replace_secrets(options, "options", collect)
    return secrets


def without_known(text: str, secrets: Iterable[str]) -> str:
    """Hides each of `secrets` in `text`."""
    # A very short one would be found all over an ordinary text.
    long_enough = [secret for secret in secrets if len(secret) > 3]
    for secret in sorted(long_enough, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def redact(message: str, secrets: Iterable[str] = ()) -> str:
    """Hides `secrets` in an error message, and anything else that looks like a secret."""
    return _replace_secrets(without_known(message, secrets), "options", lambda _: HIDDEN)


def for_sharing(value: Any) -> Any:
    """Hides secrets, and any URL's whole login and query, since a report or a logger's page is passed on."""

    def without_queries(item: Any) -> Any:
        if isinstance(item, dict):
            return {str(key): without_queries(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(without_queries, item))
        return _QUERY.sub(rf"\1{HIDDEN}", _WHOLE_LOGIN.sub(HIDDEN, item)) if isinstance(item, str) else item

    return without_queries(_replace_secrets(value, "options", lambda _: HIDDEN))


def _replace_secrets(value: Any, key: str, replace: _Replace, label: object = None) -> Any:
    """Returns `value` with `replace` applied to each secret in it, at any depth.

    Only `options` hold keys that jaxrl does not know. Elsewhere a text may be a prompt, so only URLs are searched.
    `label` is a name that stands beside the value, as a header's or a flag's does.
    """
    if isinstance(value, dict):
        labels = {"value": value.get("name")}
        return {
            name: _replace_secrets(item, f"{key}.{name}".lstrip("."), replace, labels.get(name))
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [
            _replace_secrets(item, f"{key}.{index}", replace, _label_before(value, index))
            for index, item in enumerate(value)
        ]
    _, is_option, option = f".{key}".partition(".options")
    names = [*option.split("."), str(label)] if is_option else []
    if any(map(_is_secret_name, names)) and _may_be_secret(value, option):
        return replace(_Secret(key, str(value)))
    if not isinstance(value, str) or not (is_option or "://" in value):
        return value
    return _replace_in_text(value, key, replace, is_option=bool(is_option))


def _label_before(items: Sequence[Any], index: int) -> str | None:
    """Returns the name in `[--api-key, ...]`, or in a pair such as `[X-Api-Key, ...]`."""
    previous = str(items[index - 1]) if index else ""
    is_header = len(items) == 2 and re.fullmatch(r"(?i)authorization|\w+(?:-\w+)+", previous)
    return previous if is_header or re.fullmatch(r"--[\w-]+", previous) else None


def _may_be_secret(value: Any, option: str) -> bool:
    if isinstance(value, int):  # A password may be a PIN, but a key or a token is long.
        shortest = _SHORTEST_DISTINCTIVE if re.search(r"(?i)(keys?|token)$", option) else 4
        return value >= 10 ** (shortest - 1)
    return isinstance(value, str) and bool(value)


def _replace_in_text(text: str, key: str, replace: _Replace, *, is_option: bool) -> str:
    numbers = itertools.count(1)
    for pattern in _IN_OPTIONS if is_option else _IN_ADDRESSES:
        result = ""
        end = 0
        for match in _secret_matches(pattern, text):
            number = next(numbers)
            secret_key = key if number == 1 else f"{key}#{number}"
            secret = _Secret(secret_key, match["secret"], is_labelled=pattern is not _KNOWN_FORM)
            result += text[end : match.start("secret")] + replace(secret)
            end = match.end()
        text = result + text[end:]
    return text


def _secret_matches(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """Yields the matches that are secrets. A harmless name's value is searched too: `--url=https://host?token=abc`."""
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
