"""A client's key and headers, which may be fixed or come from functions of the run."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from .._base.callbacks import refuse_async
from .._base.redaction import readable
from .._http.endpoint import check_headers
from ..errors import LLMError, describe
from ..run import RunContext, raise_if_aborted

Key: TypeAlias = str | Callable[[RunContext[Any]], str]
Headers: TypeAlias = Mapping[str, str] | Callable[[RunContext[Any]], Mapping[str, str]]


class Credentials:
    """Makes the headers of each request. What is fixed is checked at once.

    `variable` names the key in the environment, and `headers_for` gives the API's headers for a key. `has_login` says
    that the URL or `auth` has credentials, which beat a stray key from the environment.
    """

    def __init__(
        self,
        key: Key | None,
        headers: Headers | None,
        *,
        variable: str,
        headers_for: Callable[[str], dict[str, str]],
        headers_from_env: Callable[[], dict[str, str]],
        has_login: bool,
    ) -> None:
        self._key_function = key if callable(key) else None
        self._headers_function = headers if callable(headers) else None
        refuse_async(self._key_function, "api_key")
        refuse_async(self._headers_function, "headers")
        self._headers_for = headers_for
        self.may_change = callable(key) or callable(headers)
        self._key = _clean_key(os.environ.get(variable, ""), variable) if key is None else ""
        if key is not None and not callable(key):
            self._key = _clean_key(key, "api_key")
        self._given = {} if callable(headers) else _clean_headers(headers or {})
        self._own = headers_for(self._key) | (headers_from_env() if key is None and not self._key else {})
        if key is None and has_login:
            self._own.pop("authorization", None)
        self.are_given = bool(self._key or self._given or "authorization" in self._own or self.may_change)

    def headers(self, run: RunContext, secrets: list[str]) -> dict[str, str]:
        """The headers for one request. What no error may show is added to `secrets`."""
        key, own, given = self._key, self._own, self._given
        try:
            if self._key_function:
                key = _clean_key(self._key_function(run), "api_key")
                own = self._headers_for(key)
            secrets.append(key)
            if self._headers_function:
                given = _clean_headers(self._headers_function(run))
        except Exception as error:
            raise_if_aborted(run.signal)
            if isinstance(error, LLMError):
                raise
            problem = readable(describe(error), secrets)
            raise LLMError(f"The function for api_key or headers failed, so nothing was sent: {problem}") from error
        # Any header that the user gave may be a credential. Its last word leaves out a scheme such as "Bearer".
        secrets += [value.rpartition(" ")[2] for value in (own.get("authorization", ""), *given.values())]
        return {"content-type": "application/json", **own, **given}


def _clean_key(given: object, what: str) -> str:
    """The key without the invisible characters that copying adds."""
    if not isinstance(given, str):
        raise TypeError(f"api_key must be a string, or a function that returns one, not {type(given).__name__}")
    key = given.strip().strip("\ufeff\u200b")
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"{what} has a line break or a character that is not ASCII inside it; copy the key again")
    return key.removeprefix("Bearer ")


def _clean_headers(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise TypeError(f"headers must be a dict, or a function that returns one, not {type(given).__name__}")
    return {name.lower(): value for name, value in check_headers(given).items()}
