"""Structured output: the model hands its answer to one more tool, which every provider can do."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from attrs import evolve

from .._base.jsonable import to_json
from ..errors import describe
from ..messages import AgentToolCall
from ..tools._lifecycle import readable_arguments
from ..tools._schema import callers_names, fields_of, is_record
from ..tools._typed import TypedFields
from ..tools._validation import InvalidArguments, invalid
from ..tools.definition import AgentTool
from ..tools.state import AgentContext

_FENCED = re.compile(r"```(?:json)?\s*\n(.*?)```", re.DOTALL | re.IGNORECASE)


class OutputType:
    """`read_call` and `read_text` give the answer's JSON text and its value, or raise `InvalidArguments`."""

    def __init__(self, cls: type) -> None:
        names = callers_names()
        self._cls = cls
        self._fields = TypedFields(fields_of(cls, names), names)
        about = (vars(cls).get("__doc__") or "").strip()
        about = "" if about.startswith(f"{cls.__name__}(") else about  # a dataclass's default is its signature
        description = f"Give your final answer. Call this last, and alone. {about}".strip()
        self._tool = AgentTool("final_answer", description, self._fields.schema, lambda args: None)

    def tool_among(self, tools: Mapping[str, AgentTool]) -> AgentTool:
        tool = self._tool
        while tool.name in tools:
            tool = evolve(tool, name=f"{tool.name}_")
        return tool

    def offer(self, context: AgentContext) -> tuple[AgentContext, str]:
        """The context with the answer's tool in it, and that tool's name."""
        tool = self.tool_among(context.tools)
        prompt = f"{context.system_prompt}\n\nGive your final answer by calling {tool.name}.".lstrip()
        return AgentContext(prompt, context.messages, MappingProxyType({**context.tools, tool.name: tool})), tool.name

    def read_call(self, call: AgentToolCall) -> tuple[str, Any]:
        args = self._fields.check(readable_arguments(call))
        try:
            return to_json(args), self._cls(**self._fields.build(args))
        except InvalidArguments:
            raise
        except Exception as error:  # the class's own validators
            raise invalid([describe(error)]) from error

    def read_text(self, text: str) -> Any:
        """Small models often write the JSON instead of calling the tool."""
        fenced = _FENCED.findall(text) if not text.lstrip().startswith("{") else []
        try:
            args = json.loads(fenced[0] if len(fenced) == 1 else text, parse_constant=_not_json)
        except (ValueError, RecursionError):
            raise InvalidArguments("That is text, not the structured answer") from None
        return self.read_call(AgentToolCall("answer", self._tool.name, args))[1]


def _not_json(word: str) -> None:
    raise ValueError(word)


_cached = lru_cache(maxsize=256)(OutputType)


def as_output_type(cls: Any) -> OutputType:
    if not is_record(cls):
        raise TypeError(f"output_type must be an attrs class, a dataclass or a TypedDict, not {cls!r}")
    try:
        return _cached(cls)
    except TypeError as error:
        raise TypeError(f"output_type {cls.__name__}: {error}") from None
