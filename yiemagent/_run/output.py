"""Structured output: the model hands its answer to one more tool, which every provider can do."""

import re
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from attrs import evolve

from .._base.jsonable import from_json, refuse_nan, to_json
from ..errors import describe
from ..messages import AgentToolCall
from ..run import AbortSignal, raise_if_aborted
from ..tools._budget import TooMuchWorkError, budget_for
from ..tools._lifecycle import readable_arguments
from ..tools._schema import callers_names, fields_of, is_record
from ..tools._typed import TypedFields
from ..tools._validation import InvalidArguments, invalid
from ..tools.definition import AgentTool
from ..tools.state import AgentContext

_FENCED = re.compile(r"```(?:json)?[^\S\n]*\n(.*?)```", re.DOTALL | re.IGNORECASE)


class OutputType:
    """A run's `output_type`: the tool that the model answers through, and the reading of its answer.

    Reading raises `InvalidArguments` for a bad answer, and the reason of `signal` once that is set.
    """

    def __init__(self, cls: type) -> None:
        names = callers_names()
        self._cls = cls
        self._fields = TypedFields(fields_of(cls, names), names)
        about = (vars(cls).get("__doc__") or "").strip()
        about = "" if about.startswith(f"{cls.__name__}(") else about  # a dataclass's default is its signature
        description = f"Give your final answer. Call this last, and alone. {about}".strip()
        self._tool = AgentTool("final_answer", description, self._fields.schema, lambda args: None)

    def offer(self, context: AgentContext) -> tuple[AgentContext, str]:
        """The context with the answer's tool in it, and that tool's name."""
        tool = self._tool
        while tool.name in context.tools:  # the application's own tool keeps its name
            tool = evolve(tool, name=f"{tool.name}_")
        prompt = f"{context.system_prompt}\n\nGive your final answer by calling {tool.name}.".lstrip()
        return AgentContext(prompt, context.messages, MappingProxyType({**context.tools, tool.name: tool})), tool.name

    def read_call(self, call: AgentToolCall, signal: AbortSignal) -> tuple[str, Any]:
        """The answer as JSON text, and as a value of the type."""
        args = readable_arguments(call)
        try:
            with budget_for(args, signal):
                args = self._fields.check(args)
                return to_json(args), self._cls(**self._fields.build(args))
        except (InvalidArguments, TooMuchWorkError) as error:
            raise InvalidArguments(str(error)) from None
        except Exception as error:  # the class's own validators, or an abort
            raise_if_aborted(signal)
            raise invalid([describe(error)]) from error

    def read_text(self, text: str, signal: AbortSignal) -> Any:
        """Small models often write the JSON instead of calling the tool."""
        fenced = _FENCED.findall(text) if not text.lstrip().startswith("{") else []
        try:
            args = from_json(fenced[0] if len(fenced) == 1 else text, parse_constant=refuse_nan)
        except ValueError:
            raise InvalidArguments("That is text, not the structured answer") from None
        return self.read_call(AgentToolCall("answer", self._tool.name, args), signal)[1]


_cached = lru_cache(maxsize=256)(OutputType)


def as_output_type(cls: Any) -> OutputType:
    if not is_record(cls):
        raise TypeError(f"output_type must be an attrs class, a dataclass or a TypedDict, not {cls!r}")
    try:
        return _cached(cls)
    except TypeError as error:
        raise TypeError(f"output_type {cls.__name__}: {error}") from None
