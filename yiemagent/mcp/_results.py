"""Holding a server to the `outputSchema` of its tool."""

from contextlib import suppress

from attrs import evolve, frozen

from .._base.jsonable import to_jsonable
from ..messages import TextContent
from ..results import AgentToolResult
from ..run import AbortSignal
from ..tools._budget import TooMuchWorkError, within_budget
from ..tools._validation import InvalidArguments, Validator
from .protocol import Json, object_at, result_from_mcp


@frozen
class OutputSchema:
    """What a tool has promised of its `structuredContent`."""

    schema: Json

    def breach_in(self, result: Json, signal: AbortSignal) -> str | None:
        if "structuredContent" not in result:
            return "it has no structuredContent"
        value = result["structuredContent"]
        # The tool has run, so a result that is too costly to check is passed on and not thrown away.
        with suppress(TooMuchWorkError, RecursionError, ValueError, TypeError):
            return within_budget({"": value}, signal, lambda: self._describe_breach(value))
        return None

    def _describe_breach(self, value: object) -> str | None:
        validator = Validator(self.schema, check_patterns=False)
        if validator.accepts(value):
            return None
        try:
            if isinstance(value, dict):
                validator.check(to_jsonable(value))  # only for its words, and on a copy, as it coerces in place
        except InvalidArguments as error:
            return str(error).replace("Invalid arguments: ", "").replace("required arguments", "fields")
        return "a value has the wrong type"


def output_schema_in(definition: Json) -> OutputSchema | None:
    schema = object_at(definition, "outputSchema")
    return OutputSchema(schema) if schema else None


def checked_result(result: Json, promised: OutputSchema | None, signal: AbortSignal) -> AgentToolResult:
    """A result that breaks the promise becomes an error. It keeps its content, but has no `details` to be relied on."""
    converted = result_from_mcp(result)
    breach = promised.breach_in(result, signal) if promised and not converted.is_error else None
    if breach is None:
        return converted
    note = TextContent(f"The tool ran, but its result does not match its outputSchema: {breach}.\n")
    return evolve(converted, content=(note, *converted.content), details=None, is_error=True)
