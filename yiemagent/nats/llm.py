"""A model behind a subject."""

import json
from typing import Any

from .._base.cancel import check_timeout
from ..errors import AgentTimeoutError, ContextOverflowError, LLMError, describe
from ..models import LLMModel
from ..providers._client import ChatClient
from ..run import RunContext, raise_if_aborted
from ._codec import BodyCodec, Codec
from .connection import NatsConnection, check_connection, check_subject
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
        self._has_codec = codec is not None
        if options.pop("stream", None):
            raise ValueError("NatsLLM takes each reply in one piece, so it has no stream=")
        super().__init__(model, f"NATS subject {self._subject}", stream=False, options=options)

    def _send(self, body: bytes, run: RunContext, stream: bool) -> Any:
        if stream:
            raise LLMError("NatsLLM takes each reply in one piece; leave stream out of the options.")
        if self._has_codec:
            try:
                body = self._codec.encode(json.loads(body))
            except Exception as error:
                raise LLMError(f"The codec could not encode the request: {describe(error)}") from error
        try:
            data = self._connection._request(self._subject, body, self._timeout, run.signal)
        except (NatsError, AgentTimeoutError) as error:
            raise_if_aborted(run.signal)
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
