"""Hides what looks like a secret, since a report or a logger's page is made to be passed on."""

import re
from typing import Any

HIDDEN = "(hidden)"
_SECRET_KEY = re.compile(r"(key|token|secret|password|passwd|passphrase|credentials?|auth|authorization|cookie)$", re.I)
_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(://[^\s?]+\?)\S+")


def redacted(value: Any) -> Any:
    """Takes out the logins and queries of addresses, and whatever is kept under a name such as `api_key`."""
    if isinstance(value, dict):
        return {str(key): HIDDEN if _is_secret(str(key), it) else redacted(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redacted, value))
    return _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub(HIDDEN, value)) if isinstance(value, str) else value


def _is_secret(key: str, value: Any) -> bool:
    return bool(_SECRET_KEY.search(key)) and not isinstance(value, bool | None)
