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
    """An `llm_call` that sends OpenAI's chat request to a subject, and takes a chat completion back, in one piece.

    `timeout` bounds each request, in seconds. Other keywords, such as `temperature`, go into each request.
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
