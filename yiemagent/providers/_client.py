"""What every built-in client does, whatever carries its bytes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from attrs import evolve

from .._llm.attempt import Attempt
from .._llm.calling import BUILT_IN_CALLS, PLAIN_CALL, as_llm_error, models_of
from .._llm.failures import refused_fields
from .._llm.formats.chat import ChatEncoder
from .._llm.formats.encoder import Encoder, to_bytes
from .._llm.formats.request import Json
from .._llm.replies.draft import Draft
from .._llm.replies.reading import Reading, Responder, read
from ..errors import LLMError
from ..models import LLMModel, as_model
from ..run import RunContext


class ChatClient(ABC):
    """The base of the built-in clients: it builds a request, has a subclass `_send` it, and reads the reply.

    The loop enters at `_call_model`, and user code at `__call__`. `address` names the server in errors and in the
    origins of messages, so it holds no credentials. A subclass that has some sets `_responder.secrets`,
    which keeps them out of errors.
    """

    _api: ClassVar[str] = "openai"
    _encoder: ClassVar[type[Encoder]] = ChatEncoder

    def __init__(
        self, model: LLMModel | str, address: str, *, stream: bool | None = False, options: Json | None = None
    ) -> None:
        self.model = as_model(model)
        if stream is not None and not isinstance(stream, bool):
            raise TypeError(f"stream must be True, False or None, not {stream!r}")
        self._stream = stream
        self._options = _merge_extra_body(options or {})
        for name, value in self._options.items():
            try:
                to_bytes(value)
            except (TypeError, ValueError) as error:
                raise TypeError(f"the option {name} goes into each request, so it must be JSON: {error}") from None
        self._address = address
        self._responder = Responder(address, f"{address} {self.model.id}", self._api)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model.id!r}, at {self._address})"

    @abstractmethod
    def _send(self, body: bytes, run: RunContext, stream: bool) -> Any:
        """Send a request's JSON, and return the reply parsed, or an iterator of chunks.

        Raises `LLMError`, as `_llm.failures.failure` makes them, or the reason of `run.signal`.
        """

    def __call__(self, request: Json, *, run: RunContext | None = None) -> Any:
        """Send one request, and return the server's reply as a dict, or an iterator of its chunks if it streams.

        Inside an agent's own `llm_call` it follows that run, so abort, deadlines and streaming work through a wrapper.
        """
        if not isinstance(request, Mapping) or not isinstance(request.get("messages"), list | tuple):
            raise TypeError('a request is a dict with a list of "messages"; to ask a question, use ask_agent')
        attempt = Attempt(system_prompt="", messages=(), tools={}, run=run or RunContext(), request=dict(request))
        if outer := PLAIN_CALL.get():
            attempt.messages, attempt.run = outer.attempt.messages, run or outer.attempt.run
            # Stream only a request that holds the turn's last message. Any other is a question of the wrapper's own,
            # such as a check of the prompt, and wants a whole reply.
            last = list(outer.request.get("messages") or ())[-1:]
            attempt.stream = outer.attempt.stream and any(entry in request["messages"] for entry in last)
        responder = self._responder_for(attempt)
        try:
            reply = self._request(attempt, responder)
            if isinstance(reply, dict):
                Draft().read_envelope(reply)  # raises for a failure that came as a 200
            if outer:
                outer.answers.append((reply, responder, attempt.model or self.model))
            return reply
        except Exception as error:
            failure = as_llm_error(error, attempt, responder)
        raise failure  # outside the handler, so that the server's unredacted words are not its context

    def _call_model(self, attempt: Attempt, place: str) -> Reading:
        """Do the work of `call_model` for this client."""
        responder = self._responder_for(attempt)
        try:
            return (yield from read(self._request(attempt, responder), attempt, lambda: responder))
        except Exception as error:
            failure = as_llm_error(error, attempt, responder)
        raise failure  # outside the handler, so that the server's unredacted words are not its context

    def _responder_for(self, attempt: Attempt) -> Responder:
        """Who will answer this attempt. It also sets `attempt.model`, whose prices apply.

        A run's options may name another model than the client's, to which nothing that we know of ours applies.
        """
        name = attempt.options.get("model") or (attempt.request or {}).get("model") or self.model.id
        own = self.model if name == self.model.id else LLMModel(str(name))
        # The agent's `model=` fills in for a client that was given a bare name.
        if attempt.model is None or own.cost is not None or own is not self.model:
            attempt.model = own
        return self._responder if own is self.model else evolve(self._responder, origin=f"{self._address} {name}")

    def _request(self, attempt: Attempt, responder: Responder) -> Any:
        """Send the request. If the server calls an optional field unsupported, send it once more without that field."""
        body, stream, sent = self._encode(attempt, responder.origin, responder.refuses)
        try:
            return self._send(body, attempt.run, stream)
        except LLMError as error:
            if (refused := refused_fields(error, sent)) <= responder.refuses:
                raise
        reply = self._send(self._encode(attempt, responder.origin, responder.refuses | refused)[0], attempt.run, stream)
        # Remembered only now that leaving them out has helped.
        responder.refuses |= refused
        return reply

    def _encode(self, attempt: Attempt, origin: str, refuses: frozenset[str]) -> tuple[bytes, bool, set[str]]:
        """The request's bytes, whether it asks for a stream, and the names of the optional fields in it."""
        # Later options win, and None removes one.
        options = {"model": self.model.id, **self._options, **_merge_extra_body(attempt.request or {})}
        options |= _merge_extra_body(attempt.options)
        options = {name: value for name, value in options.items() if value is not None}
        stream = bool(options.get("stream", attempt.stream if self._stream is None else self._stream))
        options["stream"] = stream
        key = (self, origin, refuses)
        fresh = partial(self._encoder, self.model, origin, refuses)
        try:
            if "messages" in options or attempt.request is not None:
                # User code made these messages, and may make them differently each time, so nothing is kept.
                encoder = fresh()
                system = encoder.add_entries(list(options.pop("messages")), attempt.messages)
            else:
                # The run's encoder leaves the memo while it changes, so that a failure cannot leave half a message.
                encoder, system = attempt.memo.pop(key, None) or fresh(), attempt.system_prompt
                if attempt.messages[: len(encoder.history)] != encoder.history:
                    encoder = fresh()  # the history was pruned or summarised
                encoder.extend(attempt.messages)
                attempt.memo[key] = encoder
            if "tools" in options or attempt.request is not None:
                tools = [encoder.convert_tool(tool) for tool in options.pop("tools", [])]
            else:
                tools = encoder.tools(attempt.tools)
            return to_bytes(encoder.request(system, tools, options)), stream, encoder.sent
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise LLMError(f"The request is not JSON in OpenAI's chat format, so it was not sent: {problem}") from error


BUILT_IN_CALLS[ChatClient.__call__] = ChatClient._call_model
models_of.register(ChatClient, lambda client: (client.model,))


def _merge_extra_body(options: Mapping[str, Any]) -> Json:
    """`options` with `extra_body` merged in. The official SDKs take unknown fields so, and people bring the habit."""
    flat = dict(options)
    flat.update(flat.pop("extra_body", None) or {})
    return flat
