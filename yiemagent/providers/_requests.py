"""Puts a built-in client's request together, from its settings, an attempt and the mends in force."""

from collections.abc import Iterator
from contextlib import contextmanager

from attrs import frozen

from .._llm.attempt import Attempt
from .._llm.formats.encoder import Encoder, to_bytes
from .._llm.formats.options import merge_options, output_limit
from .._llm.formats.request import Json
from .._llm.formats.schemas import for_native_output
from .._llm.formats.wire import Wire
from .._llm.mends.applied import BOUND, NO_NATIVE, Mends
from .._llm.mends.mender import Mender
from .._llm.native import without_answer_tool
from ..errors import LLMError
from ..models import LLMModel


@frozen(eq=False)
class RequestSettings:
    """Those of a client's arguments that shape its requests."""

    wire: Wire
    model: LLMModel
    stream: bool | None
    options: Json
    output_mode: str | None
    hosted_tools: list[Json]


class RequestBuilder:
    """Builds the request of one attempt, as often as a `Mender` asks."""

    def __init__(self, settings: RequestSettings, attempt: Attempt, origin: str) -> None:
        self._settings = settings
        self._attempt = attempt
        self._origin = origin
        self._built: list[tuple[Json, Encoder]] = []
        self.stream = False

    def build(self, mends: Mends) -> Json:
        with _checking_the_format():
            attempt, schema = self._asking_natively(mends) or (self._attempt, None)
            settings = self._settings
            options = merge_options(
                {"model": settings.model.id}, settings.options, attempt.request or {}, attempt.options
            )
            self.stream = bool(options.get("stream", attempt.stream if settings.stream is None else settings.stream))
            options["stream"] = self.stream
            encoder, system, tools = self._encode(attempt, options, mends)
            if schema is not None:
                schema, strict = for_native_output(schema)
                encoder.ask_for_schema(options, schema, strict=strict)
            request = encoder.request(system, tools + settings.hosted_tools, options)
        self._built.append((request, encoder))
        return request

    def finish(self, mender: Mender) -> bytes:
        """The bytes of the request that `mender` has settled on. The attempt learns what its reply must know of it."""
        encoder = next(encoder for request, encoder in self._built if request is mender.request)
        for message, part in encoder.left_out:
            mender.leave_out(message, part)
        limit = output_limit(mender.request)
        self._attempt.output_limit, self._attempt.prefix = limit if isinstance(limit, int) else None, encoder.prefix
        with _checking_the_format():
            return to_bytes(mender.request)

    def _asking_natively(self, mends: Mends) -> tuple[Attempt, Json] | None:
        answer, mode = self._attempt.answer_tool, self._settings.output_mode
        if answer and (mode == "native" or (mode is None and answer.after_prose and NO_NATIVE not in mends)):
            return without_answer_tool(self._attempt, answer)
        return None

    def _encode(self, attempt: Attempt, options: Json, mends: Mends) -> tuple[Encoder, object, list[Json]]:
        """An encoder that holds the messages, with the system prompt and the tools. Those leave `options`."""
        settings = self._settings
        encoder = settings.wire.encoder(settings.model, self._origin, mends)
        if "tools" in options or attempt.request is not None:
            tools = [encoder.tool(tool) for tool in options.pop("tools", [])]
        else:
            tools = encoder.tools(attempt.tools)
        if "messages" in options or attempt.request is not None:
            # User code made these messages, and may make them differently each time, so nothing is kept.
            entries = list(options.pop("messages"))
            encoder.begin(system := encoder.system_in(entries), tools)
            encoder.add_entries(entries, attempt.messages)
            return encoder, system, tools
        encoder.begin(attempt.system_prompt, tools)
        # The run keeps the encoder of each attempt's first request. It cannot serve again if the mends depend on the
        # system prompt and the tools, or once the history was pruned or summarised.
        is_kept = not self._built and BOUND not in mends
        key = (settings, self._origin)
        # It leaves the memo while it changes, so that a failure cannot leave half a message.
        last: Encoder | None = attempt.memo.pop(key, None) if is_kept else None
        if last and last.mends == mends and attempt.messages[: len(last.history)] == last.history:
            encoder = last
        encoder.extend(attempt.messages)
        if is_kept:
            attempt.memo[key] = encoder
        return encoder, attempt.system_prompt, tools


@contextmanager
def _checking_the_format() -> Iterator[None]:
    """User code may have made the request, and then anything can be wrong with it."""
    try:
        yield
    except LLMError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise LLMError(f"The request is not JSON in OpenAI's chat format, so it was not sent: {problem}") from error
