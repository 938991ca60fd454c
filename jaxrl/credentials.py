"""Finds keys, tokens and passwords in settings and in text, so that nothing that a run writes holds one.

A stored config has `${NAME}` in a secret's place, which is read from the environment when that config is loaded.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxrl.errors import ConfigError

HIDDEN = "(hidden)"
_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_SECRET_NAME = re.compile(
    r"(?i)(?:keys?|token|secrets?|password|passwd|pwd|pass|passphrase|credentials?|auth|authorization|cookies?|bearer"
    r"|sig|signature|(?:^|[_.-])(?:pat|jwt|pin))$"
)
_HARMLESS_NAME = re.compile(
    r"(?i)(?:^|[_.-])(?:(?:answer|prompt|question|input|output|label|text|column|sort|primary|cache|reward)_?keys?"
    r"|(?:bos|eos|pad|unk|sep|stop|start|end|think|image|per|max|min)_?token|(?:by|com|first_|second_|multi_?)pass)$"
)
_VALUE = r"""(?:\$\{\w+\}|[^\s&;#'"]+)"""
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:@]*:)?(?P<secret>[^/\s]+)(?=@)")
_PARAMETER = re.compile(rf"(?:(?<=[?&;\s])|^)(?P<name>[\w.-]{{1,64}})=(?P<secret>{_VALUE})")
_WEBHOOK_CODE = re.compile(rf"[?&]code=(?P<secret>{_VALUE})")
_HEADER = re.compile(rf"(?:\bBearer |(?i:authorization: ?basic |api-key: ?))(?P<secret>{_VALUE})")
_KNOWN_FORM = re.compile(r"(?<![\w-])(?P<secret>(?:sk-|hf_|ghp_|github_pat_|AIza|xox[bp]-)[\w-]{16,}|\$\{JAXRL_\w+\})")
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
    variables = {value: name for name, value in sorted(os.environ.items(), reverse=True) if name.isidentifier()}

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
        found.append(secret.value)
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


def _replaced(value: Any, key: str, replace: _Replace) -> Any:
    """Only `options` hold what jaxrl does not know. Elsewhere a text may be a prompt, so only addresses count."""
    if isinstance(value, dict):
        return {name: _replaced(item, f"{key}.{name}".lstrip("."), replace) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, f"{key}.{place}", replace) for place, item in enumerate(value)]
    _, is_option, option = f".{key}".partition(".options")
    if any(map(_is_secret_name, option.split("."))) and value and not isinstance(value, bool | float):
        is_counter = isinstance(value, int) and re.search(r"(?i)(keys?|token)$", option)
        return value if is_counter or not isinstance(value, str | int) else replace(_Secret(key, str(value)))
    if not isinstance(value, str) or not (is_option or "://" in value):
        return value
    return _replaced_in_text(value, key, replace, is_option=bool(is_option))


def _replaced_in_text(text: str, key: str, replace: _Replace, *, is_option: bool) -> str:
    numbers = itertools.count(1)

    def replace_match(match: re.Match[str]) -> str:
        name, start = match.groupdict().get("name"), match.start("secret") - match.start()
        if name and not _is_secret_name(name):
            return match[0]
        number = next(numbers)
        secret = _Secret(key if number == 1 else f"{key}#{number}", match["secret"], match.re is not _KNOWN_FORM)
        return match[0][:start] + replace(secret)

    for pattern in (_LOGIN, _PARAMETER, _WEBHOOK_CODE, *((_HEADER, _KNOWN_FORM) if is_option else ())):
        text = pattern.sub(replace_match, text)
    return text


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)
