"""A model behind a subject."""

from typing import Any

from .._base.cancel import CancelScope, check_timeout
from .._base.jsonable import from_json
from .._llm.attempt import Attempt
from ..errors import AgentTimeoutError, ContextOverflowError, LLMError, describe
from ..models import LLMModel
from ..providers._client import ChatClient
from ..run import raise_if_aborted
from ._bridge import PendingWork
from ._codec import BodyCodec, Codec
from ._request import send_request
from .connection import NatsConnection, bridge_of, check_connection, check_subject
from .errors import NatsError, RefusedError, TooLargeError


class NatsLLM(ChatClient):
    """A model behind a NATS subject, to give to `YiemAgent`.

    It sends OpenAI's chat request as JSON, and takes a chat completion back in one piece: it does not stream. A failure
    raises `LLMError`. A request that passes the broker's `max_payload` raises `ContextOverflowError`, so an agent
    shortens the history.

    - `connection` and `subject` say where the model's server listens.
    - `model` is the model's name, or an `LLMModel` that also has its window and prices.
    - `timeout` is the most seconds for one request. None lifts the limit.
    - `codec` wraps each body in your own envelope, with the methods `encode(dict) -> bytes` and `decode(bytes) ->
      dict`. They are called on the requesting thread, and if one raises, the request fails.
    - `options`, such as `temperature`, go into each request.
    """

    def __init__(
        self,
        connection: NatsConnection,
        subject: str,
        model: LLMModel | str = "default",
        *,
        timeout: float | None = 600,
        codec: Codec | None = None,
        **options: Any,
    ) -> None:
        self._connection = check_connection(connection)
        self._subject = check_subject(subject)
        self._timeout = check_timeout(timeout)
        self._codec = BodyCodec(codec)
        if options.pop("stream", None):
            raise ValueError("NatsLLM takes each reply in one piece, so it has no stream=")
        super().__init__(model, f"NATS subject {self._subject}", stream=False, options=options, output_mode="tool")

    def _send(self, body: bytes, attempt: Attempt, stream: bool) -> Any:
        if stream:
            raise LLMError("NatsLLM takes each reply in one piece; leave stream out of the options.")
        if self._codec.custom is not None:
            try:
                body = self._codec.encode(from_json(body))
            except Exception as error:
                raise LLMError(f"The codec could not encode the request: {describe(error)}") from error
        pending = PendingWork(CancelScope(self._timeout, attempt.run.signal))
        try:
            data = send_request(bridge_of(self._connection), self._subject, body, pending)
        except (NatsError, AgentTimeoutError) as error:
            raise_if_aborted(attempt.run.signal)
            if isinstance(error, TooLargeError):  # a shorter history would fit, as with a model's own window
                raise ContextOverflowError(str(error)) from error
            raise LLMError(str(error), retryable=not isinstance(error, RefusedError)) from error
        try:
            reply = self._codec.decode(data)
        except ValueError as error:
            raise LLMError(f"Could not read the reply on {self._subject}: {error}") from error
        if not isinstance(reply, dict):
            raise LLMError(f"The reply on {self._subject} is not a chat completion: {repr(reply)[:200]}")
        return reply
