"""Every error that a run can end in."""

from typing import Any, TypeVar

from attrs import frozen

from .models import NO_USAGE, LLMUsage


class AgentError(Exception):
    """The base of the library's errors. One that ends a run carries that run's `run_id`, `usage` and `cost`."""

    run_id: str | None = None
    usage: LLMUsage = NO_USAGE
    cost: float | None = None


@frozen
class Complaint:
    """What a model's server said when it refused a request, kept on the error for the code that mends the request."""

    text: str = ""  # with secrets removed, and not cut short as the error's message is
    window: int | None = None  # the size of its window in tokens, if it named that
    tokens: int | None = None  # the size of the request in tokens, if it named that
    cut_off: bool = False  # the reply reached a token limit before it gave any answer
    for_media: bool = False  # the request was too large because of images or files, and not of its text


class LLMError(AgentError):
    """The model could not be reached, refused the request, or sent something that is no reply."""

    _complaint = Complaint()

    def __init__(
        self, message: str = "", *, status: int | None = None, retryable: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after


class ContextOverflowError(LLMError):
    """The request does not fit the model's window."""


class OptionError(LLMError, ValueError):
    """A run's options hold something that must not go into a request."""


E = TypeVar("E", bound=LLMError)


def with_complaint(error: E, complaint: Complaint) -> E:
    error._complaint = complaint
    return error


def complaint_of(error: LLMError) -> Complaint:
    return error._complaint


class MCPError(AgentError):
    """A tool server could not be reached, or answered with an error, whose `code` and `data` are then here."""

    def __init__(self, message: str = "", *, code: int | None = None, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data


class LimitError(AgentError):
    """A run or its input passed a limit."""


class OutputError(AgentError):
    """The model gave no valid `output_type`. `raw` is its last attempt."""

    def __init__(self, message: str = "", *, raw: str = "") -> None:
        super().__init__(message)
        self.raw = raw


class AbortedError(AgentError):
    """The run was aborted."""


class ApprovalPendingError(AgentError):
    """Tool calls wait for a decision, so the conversation takes no new message."""


class ConflictError(AgentError, ValueError):
    """The call does not fit the conversation as it now is: a reused `request_id`, a stale decision."""


class AgentBusyError(AgentError):
    """A queue stayed full, a conversation stayed held, or the call could only deadlock."""


class AgentStoppedError(AgentError):
    """The agent was stopped, or lost its hold on a stored conversation."""


class AgentTimeoutError(AgentError, TimeoutError):
    """A wait or a run passed its `timeout`."""


class RunStoppedError(AbortedError, AgentStoppedError):
    """The run was aborted because its agent was stopped; callers may catch it as either."""


def describe(error: BaseException) -> str:
    """An exception's type and message, even if its `__str__` is broken."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
