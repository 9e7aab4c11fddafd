"""Defining tools."""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial, update_wrapper
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from attrs import evolve, field, frozen

from .._base.callbacks import refuse_async, with_run
from .._base.cancel import check_timeout
from ..models import ToolSpec, derived
from ._typed import TypedFunction

P = ParamSpec("P")
R = TypeVar("R")

_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@frozen(eq=False)
class AgentTool(ToolSpec):
    """A tool: `execute(args)` gets checked arguments, and returns an `AgentToolResult`, text or a JSON-ready value.

    It runs on the run's thread, unless it has a `timeout` or the batch is parallel. If it raises, the model reads the
    exception's type and message. `prepare_arguments(args)` may rewrite the arguments before they are checked, and
    `validate_required_args(args)` replaces the schema's check: it returns None, or the error text.
    """

    execute: Callable[..., Any] = field(repr=False)
    label: str | None = field(default=None, kw_only=True)
    prepare_arguments: Callable[..., dict[str, Any]] | None = field(default=None, kw_only=True, repr=False)
    validate_required_args: Callable[..., str | None] | None = field(default=None, kw_only=True, repr=False)
    parallel_tool_execute: bool = field(default=True, kw_only=True)
    timeout: float | None = field(default=None, kw_only=True, converter=check_timeout)
    needs_approval: bool = field(default=False, kw_only=True)
    # An MCP server's hints about the tool, such as `readOnlyHint`. They are the server's word, and nothing checks them.
    annotations: dict[str, Any] = field(factory=dict, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a tool's name must be a non-empty string, not {self.name!r}")
        if not isinstance(self.description, str):
            raise TypeError(f"tool {self.name}: the description must be a string")
        if not isinstance(self.input_schema, Mapping):
            raise TypeError(f"tool {self.name}: input_schema must be a dict that holds a JSON Schema")
        super().__attrs_post_init__()
        if self.label is None:
            object.__setattr__(self, "label", self.name)
        derived(self, callbacks_of)


@frozen(eq=False)
class RemoteTool(AgentTool):
    """A tool of an MCP server. The regular expressions in its schema are left for that server to check."""


def callbacks_of(tool: AgentTool) -> dict[str, Callable[..., Any]]:
    """The tool's callbacks by name, each taking `(args, run=run)`."""
    optional = {"prepare_arguments": tool.prepare_arguments, "validate_required_args": tool.validate_required_args}
    given = {"execute": tool.execute} | {name: each for name, each in optional.items() if each is not None}
    return {
        name: each if isinstance(each, TypedFunction) else with_run(each, f"{name} of tool {tool.name}")
        for name, each in given.items()
    }


@frozen(eq=False, slots=False)
class FunctionTool(AgentTool, Generic[P, R]):
    """What `@tool` makes: a tool that can still be called as the function."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        function: Callable[P, R] = self.__dict__["__wrapped__"]
        return function(*args, **kwargs)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        function = getattr(self.execute, "function", self.execute)
        self.__dict__.update(vars(update_wrapper(lambda: None, function, updated=())))
        self.__dict__.update(__name__=getattr(function, "__name__", self.name), __doc__=function.__doc__)


class _Options(TypedDict, total=False):
    name: str
    description: str
    label: str
    prepare_arguments: Callable[..., dict[str, Any]]
    validate_required_args: Callable[..., str | None]
    parallel_tool_execute: bool
    timeout: float | None
    needs_approval: bool


@overload
def tool(function: Callable[P, R], /, **options: Unpack[_Options]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a tool of a typed function or bound method. The options are `AgentTool`'s.

    The docstring is the description, `Annotated[T, "text"]` describes a parameter, and a `RunContext` parameter is
    hidden from the model.
    """
    if function is None:
        return partial(tool, **options)
    if isinstance(function, AgentTool):
        return evolve(function, **options)
    if not callable(function):
        raise TypeError(f"a tool is made from a function, not from {function!r}; for a name, write @tool(name=...)")
    named = function.func if isinstance(function, partial) else function
    name = options.pop("name", getattr(named, "__name__", type(named).__name__))
    if name == "<lambda>":
        raise TypeError("a lambda has no name for the model to call; write tool(lambda ..., name=...)")
    refuse_async(function, f"tool {name}")
    refuse_async(inspect.unwrap(function), f"tool {name}")
    if inspect.isgeneratorfunction(function):
        raise TypeError(f"tool {name} is a generator; return a list, and report on the way with run.progress()")
    try:
        typed = TypedFunction(function)
    except TypeError as error:
        raise TypeError(f"tool {name}: {error}") from None
    if "self" in typed.schema["properties"]:
        raise TypeError(f"tool {name} is an unbound method; make the tool from an instance: tool(instance.{name})")
    return FunctionTool(name, options.pop("description", inspect.getdoc(named) or ""), typed.schema, typed, **options)


def wire_name(name: str) -> str:
    """A name that every provider accepts. It depends on `name` alone, so stored calls keep their meaning."""
    if _VALID_NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', name).strip('_')[:57] or 'tool'}_{digest}"


def _as_offered(tool: AgentTool) -> AgentTool:
    name = wire_name(tool.name)
    return tool if name == tool.name else evolve(tool, name=name)


ToolsLike = Iterable[AgentTool | Callable[..., Any]] | Mapping[str, AgentTool]


def as_tools(tools: ToolsLike, *, for_model: bool = False) -> dict[str, AgentTool]:
    """Tools by name, in order. `for_model` renames those that a provider would refuse."""
    if not isinstance(tools, Iterable) or isinstance(tools, str):
        raise TypeError(f"tools must be a list of tools or functions, not {type(tools).__name__}")
    by_name: dict[str, AgentTool] = {}
    for given in tools.values() if isinstance(tools, Mapping) else tools:
        each = given if isinstance(given, AgentTool) else tool(given)
        if for_model:
            each = derived(each, _as_offered)
        if each.name in by_name:
            raise ValueError(f"duplicate tool name {each.name!r}; rename one with tool(function, name=...)")
        by_name[each.name] = each
    return by_name
