"""`call_model`, the one way in which the library calls a model.

An `llm_call` is either built in (`OpenAIChat`, `Fallback` and the like) or plain: any function of the user's, which
takes a request as a dict. A plain one may itself call a built-in client. `PLAIN_CALL` then tells that client which run
it serves, so that aborts, streaming and prices work through the wrapper.
"""

import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from attrs import define, field, frozen

from .._base.callbacks import with_run
from .._base.jsonable import from_json, to_json
from ..errors import LLMError
from ..messages import AssistantMessage, calls_of
from ..models import NO_USAGE, LLMModel
from ..run import raise_if_aborted
from .attempt import Attempt
from .failures import refused_fields, to_error
from .formats.request import Json, format_request, well_formed
from .opaque import CALL_FIELDS, REASONING_FIELDS, SEALED_FIELDS, sources_of, with_opaque
from .replies.reading import Reading, Source, read

OPAQUE_FIELDS = frozenset((*REASONING_FIELDS, *SEALED_FIELDS, *CALL_FIELDS))
# In `Source.refuses`: the user's function failed on text that UTF-8 cannot hold.
_SURROGATES = "lone surrogates"


@frozen
class BuiltIn:
    """How to reach one of the library's own `llm_call` classes without its public `__call__`.

    Such a class is handed the `Attempt` itself, so that it need not convert again what it sent in earlier turns.
    """

    kind: type
    # The class's own `__call__`. An object with any other is a user's wrapper, which must not be passed by.
    public_call: Callable[..., Any]
    # These take an instance first, and do the work of `call_model` and `models_of` for it.
    call_model: Callable[[Any, Attempt, str], Reading]
    models_of: Callable[[Any], tuple[LLMModel | None, ...]]


# The modules of `providers` add their classes as they are imported.
BUILT_INS: list[BuiltIn] = []


def built_in_for(llm_call: object) -> BuiltIn | None:
    return next((entry for entry in BUILT_INS if isinstance(llm_call, entry.kind)), None)


@define
class PlainCall:
    """A call to the user's own `llm_call`, as a built-in client that it wraps sees it."""

    attempt: Attempt
    request: Json
    # Each wrapped client adds the reply that it returned, its source and its model.
    answers: list[tuple[Any, Source, LLMModel]] = field(factory=list)


# Set while the user's function, or the generator that it returned, is running.
PLAIN_CALL: ContextVar[PlainCall | None] = ContextVar("yiemagent_plain_call", default=None)


def models_of(llm_call: object) -> tuple[LLMModel | None, ...]:
    """The models that may answer. A plain function gives None, as only the agent can know its model."""
    built_in = built_in_for(llm_call)
    return built_in.models_of(llm_call) if built_in else (None,)


def call_model(llm_call: Callable[..., Any], attempt: Attempt, place: str = "") -> Reading:
    """Make one attempt: yield the reply's deltas, and return the reply as a fresh message.

    It sets `attempt.usage`, and `attempt.model` if it knows who answered. It raises `LLMError`, or the reason of an
    abort. `place` is a member's position in a `Fallback`, such as "/1", which tells its plain functions apart.
    """
    attempt.usage = NO_USAGE
    raise_if_aborted(attempt.run.signal)
    built_in = built_in_for(llm_call)
    if built_in and type(llm_call).__call__ is built_in.public_call:
        return (yield from built_in.call_model(llm_call, attempt, place))
    return (yield from _call_plain(llm_call, attempt, place))


def as_llm_error(error: Exception, attempt: Attempt, source: Source) -> LLMError:
    """What a failed call raises. After an abort, that is the signal's reason, whatever broke because of it."""
    raise_if_aborted(attempt.run.signal)
    return error if isinstance(error, LLMError) else to_error(error, source.name, source.secrets)


def _call_plain(llm_call: Callable[..., Any], attempt: Attempt, place: str) -> Reading:
    """Call a user's function and read what it returns."""
    # What we learn about the function, such as the fields that it refuses, lasts for the run.
    key = (_call_plain, id(llm_call), place)
    if key not in attempt.memo:
        origin = f"callable{place} {attempt.model.id if attempt.model else ''}".strip()
        attempt.memo[key] = with_run(llm_call, "llm_call"), Source("llm_call", origin)
    function, own = attempt.memo[key]
    call = PlainCall(attempt, {})
    reply = None

    def source() -> Source:
        """Who answered: the wrapped client whose reply was passed on, or else the last one, or else the function."""
        if not call.answers:
            return own  # type: ignore[no-any-return]
        _, client, model = next((answer for answer in call.answers if answer[0] is reply), call.answers[-1])
        if model.cost is not None or attempt.model is None:
            attempt.model = model
        return client

    try:
        reply = _call_function(function, call, own)
        return (yield from read(_StreamInCall(call, reply) if isinstance(reply, Iterator) else reply, attempt, source))
    except Exception as error:
        failure = as_llm_error(error, attempt, source())
    raise failure  # outside the handler, so that the server's unredacted words are not its context


def _call_function(function: Callable[..., Any], call: PlainCall, source: Source) -> Any:
    """Call the function. If it fails on lone surrogates or an opaque field of ours, call it once more without them."""
    attempt = call.attempt
    token = PLAIN_CALL.set(call)
    try:
        call.request, sent = _plain_request(attempt, source)
        try:
            return function(call.request, run=attempt.run)
        except UnicodeEncodeError:
            if _SURROGATES in source.refuses or well_formed(text := to_json(call.request)) == text:
                raise
            source.refuses |= {_SURROGATES}
        except Exception as error:
            if not sent or not (refused := refused_fields(as_llm_error(error, attempt, source), sent) & sent):
                raise
            source.refuses |= refused
        call.request, _ = _plain_request(attempt, source)
        return function(call.request, run=attempt.run)
    finally:
        PLAIN_CALL.reset(token)


def _plain_request(attempt: Attempt, source: Source) -> tuple[Json, set[str]]:
    """The request for a user's function, and the names of the opaque fields that we put into it."""
    given = attempt.request
    if given is None:
        given = format_request(attempt.system_prompt, attempt.messages, attempt.tools)
    request = {**given, **copy.deepcopy(dict(attempt.options))} if attempt.options else copy.copy(given)
    sent: set[str] = set()
    # A server that refused one opaque field gets none.
    wanted = not source.refuses & OPAQUE_FIELDS
    if wanted and isinstance(entries := request.get("messages"), list):
        request["messages"] = entries = list(entries)
        for index, message in enumerate(sources_of(entries, attempt.messages)):
            if isinstance(message, AssistantMessage) and message.origin == source.origin:
                entries[index] = with_opaque(entries[index], message)
                sent.update(message.opaque, *(call.opaque for call in calls_of(message)))
    if _SURROGATES in source.refuses:
        request = from_json(well_formed(to_json(request)))
    return request, sent & OPAQUE_FIELDS


class _StreamInCall(Iterator[Any]):
    """A user's stream, read with `PLAIN_CALL` set: a generator runs only as it is read, and may call a client then."""

    def __init__(self, call: PlainCall, chunks: Iterator[Any]) -> None:
        self._call = call
        self._chunks = chunks

    def __next__(self) -> Any:
        token = PLAIN_CALL.set(self._call)
        try:
            return next(self._chunks)
        finally:
            PLAIN_CALL.reset(token)

    def close(self) -> None:
        if hasattr(self._chunks, "close"):
            self._chunks.close()
