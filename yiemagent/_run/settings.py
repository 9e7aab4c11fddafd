"""What an agent was built with."""

from collections.abc import Callable, Mapping
from typing import Any

from attrs import frozen

from ..events import Scope
from ..limits import Limits, Retry
from ..models import LLMModel
from ..run import RunContext
from ..tools.definition import AgentTool


@frozen(kw_only=True)
class Settings:
    """The callbacks, but for `llm_call`, take `(argument, run=run)`. None stands for the default."""

    llm_call: Callable[..., Any]
    system_prompt: str
    model: LLMModel | None
    tools: Callable[[RunContext], Mapping[str, AgentTool]]
    prepare_context: Callable[..., Any] | None
    format_msg_for_llm: Callable[..., Any] | None
    before_tool_call: Callable[..., Any] | None
    after_tool_call: Callable[..., Any] | None
    parallel_tool_execute: bool
    observers: tuple[Callable[..., Any], ...]
    limits: Limits
    retry: Retry
    thread_scope: Scope | None
    read_leaked_calls: bool
