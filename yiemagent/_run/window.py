"""Fitting a request to the model's window."""

from bisect import bisect_left
from collections.abc import Mapping
from datetime import datetime
from itertools import accumulate

from attrs import evolve, frozen

from .._base.sealed import seal
from ..errors import ContextOverflowError, LLMError, complaint_of
from ..messages import ImageContent, Message, ReasoningContent, ToolResultMessage, UserMessage, calls_of, sealed
from ..models import LLMModel, LLMUsage, ToolSpec, derived
from ..tools.state import AgentContext

# Sizes are in units: a guess at tokens, which `WindowFacts.ratio` turns into this model's tokens.
_MESSAGE_UNITS = 4
_IMAGE_UNITS = 800
# A cut goes down to this share of the budget, so that the prefix then stays the same for many turns.
_AFTER_A_CUT = 0.6
# After an overflow, the next request is at most this share of the one that failed.
_AFTER_AN_OVERFLOW = 0.8
_MARGIN = 0.95
_TELLING_UNITS = 150

_LEFT_OUT = "[This result was left out to fit the context window.]"
_CUT = "\n[The rest was cut to fit the context window.]"


def text_units(text: str) -> int:
    """Four ASCII characters make a unit. So does one Thai or Chinese character."""
    if text.isascii():
        return len(text) // 4 + 1
    return len(text) // 4 + 1 + (len(text.encode(errors="replace")) - len(text)) * 3 // 8


def message_units(message: Message) -> int:
    units = _MESSAGE_UNITS
    calls = calls_of(message)
    for block in message.content:
        if isinstance(block, ImageContent):
            units += _IMAGE_UNITS
        elif calls or not isinstance(block, ReasoningContent):  # reasoning goes back only beside calls
            units += text_units(block.text)
    for call in calls:
        units += 3 * _MESSAGE_UNITS + text_units(call.name) + text_units(seal(call, "arguments"))
    return units


def _tool_units(tool: ToolSpec) -> int:
    return 4 * _MESSAGE_UNITS + text_units(tool.name + tool.description + seal(tool, "input_schema"))


@frozen
class WindowFacts:
    """What a conversation has learnt of one model. It is stored, so that every worker makes the same cut."""

    model: str = ""
    stated: int | None = None  # the window in tokens, as the server gave it in an error
    ceiling: int | None = None  # in units: a request somewhat larger than this overflowed
    ratio: float = 1.0
    first_kept: datetime | None = None  # the timestamp of the first message that is still sent

    def uncut(self) -> "WindowFacts":
        """After a rewind. The ceiling goes too: it was a guess, and costs one request to learn again."""
        return evolve(self, first_kept=None, ceiling=None)


class Window:
    """Fits the requests of one run. `facts` holds only what a reply has borne out."""

    def __init__(self, facts: WindowFacts | None, model: LLMModel | None, reply_tokens: object = None) -> None:
        name = model.id if model else ""
        self.facts = self._trial = facts if facts and facts.model == name else WindowFacts(name)
        self._declared = model.context_window if model else None
        self._reply_tokens = reply_tokens if isinstance(reply_tokens, int) else model and model.max_tokens
        self._messages: tuple[Message, ...] = ()
        self._sums = [0]
        self._starts: list[int] = []
        self._tools: tuple[Mapping[str, ToolSpec] | None, int] = (None, 0)
        self._first = 0
        # Inside the current exchange: results before `_blanked` are left out, and whole batches before `_dropped`.
        self._blanked = self._dropped = 0
        self._sent: int | None = None

    def _tokens(self) -> int | None:
        return min(filter(None, (self._declared, self._trial.stated)), default=None)

    def _budget(self) -> int | None:
        tokens, ceiling = self._tokens(), self._trial.ceiling
        if tokens is None:
            return ceiling
        room = tokens - min(self._reply_tokens or min(tokens // 8, 8192), tokens // 2)
        return min(int(room * _MARGIN / self._trial.ratio), tokens * 100 if ceiling is None else ceiling)

    def fit(self, context: AgentContext) -> tuple[Message, ...]:
        """The messages to send. With no window known, that is all of them, at no cost."""
        if (budget := self._budget()) is None:
            return context.messages
        fixed = self._measure(context)
        messages, sums, room = context.messages, self._sums, budget - fixed
        newest = self._starts[-1] if self._starts else 0
        low = min(int(budget * _AFTER_A_CUT) - fixed if fixed < budget // 2 else int(room * _AFTER_A_CUT), room)
        first = 0 if sums[-1] <= low else self._first
        if sums[-1] - sums[first] > room:
            fitting = bisect_left(self._starts, sums[-1] - low, key=sums.__getitem__)
            first = self._starts[fitting] if fitting < len(self._starts) else newest
        if first != self._first or first == 0:
            self._first = first
            self._trial = evolve(self._trial, first_kept=messages[first].timestamp if first else None)
        kept, units = messages[first:], sums[-1] - sums[first]
        if units > room:
            kept = self._thin(kept, room, low)
            units = sum(map(message_units, kept))
        self._sent = fixed + units
        # Refuse only by the kinder estimate. In doubt the server decides, and its count corrects ours.
        if (tokens := self._tokens()) and (estimate := round(self._sent * min(self._trial.ratio, 1))) > tokens:
            raise ContextOverflowError(
                f"The newest message, the system prompt and the tools take about {estimate:,} tokens, and the model's "
                f"window has {tokens:,}. Send a shorter message, offer fewer tools, or use a larger model."
            )
        return kept

    def _measure(self, context: AgentContext) -> int:
        """Size the messages that are new since the last turn, and return the units that no cut can remove."""
        messages, known = context.messages, len(self._messages)
        if not known or messages[:known] != self._messages:
            known, self._sums, self._starts, self._blanked, self._dropped = 0, [0], [], 0, 0
        self._sums[-1:] = accumulate(map(message_units, messages[known:]), initial=self._sums[-1])
        if starts := [at for at in range(known, len(messages)) if isinstance(messages[at], UserMessage)]:
            self._starts += starts
            self._blanked = self._dropped = 0
        if not known:
            self._first = next((at for at in starts if messages[at].timestamp == self._trial.first_kept), 0)
        self._messages = messages
        if self._tools[0] is not context.tools:
            self._tools = context.tools, sum(derived(tool, _tool_units) for tool in context.tools.values())
        return self._tools[1] + text_units(context.system_prompt) + _MESSAGE_UNITS

    def _thin(self, exchange: tuple[Message, ...], room: int, low: int) -> tuple[Message, ...]:
        """Shrink one exchange: its old results first, then its old batches, and last the newest results."""
        batches = [at for at, message in enumerate(exchange) if calls_of(message)]
        if not batches:
            return exchange
        head, newest = batches[0], batches[-1]
        now = [_blank(message) if at < self._blanked else message for at, message in enumerate(exchange)]
        units = [0 if head <= at < self._dropped else message_units(message) for at, message in enumerate(now)]
        if (total := sum(units)) > room:
            for at in range(max(self._blanked, head), newest):
                if total > low:
                    now[at], self._blanked = _blank(now[at]), at + 1
                    total -= units[at] - (smaller := message_units(now[at]))
                    units[at] = smaller
            for end in batches[1:] if total > room else ():
                if total > low and end > self._dropped:
                    total -= sum(units[max(self._dropped, head) : end])
                    self._dropped = end
        if total > room:
            results = [at for at in range(newest, len(now)) if isinstance(now[at], ToolResultMessage)]
            spare = room - total + sum(units[at] for at in results)
            for left, at in enumerate(sorted(results, key=units.__getitem__)):
                now[at] = _shortened(now[at], spare // (len(results) - left))
                spare -= message_units(now[at])
        return tuple(now[:head] + now[max(self._dropped, head) :])

    def replied(self, input_tokens: int) -> None:
        """The last request went through, and the server counted this many tokens in it."""
        # A tiny request is mostly the chat template, and a very low count is a stub's or leaves out cached tokens.
        if self._sent and self._sent >= _TELLING_UNITS and (ratio := input_tokens / self._sent) > 0.3:
            self._trial = evolve(self._trial, ratio=round(min(ratio, 10), 2))
        self.facts = self._trial

    def facts_to_keep(self) -> WindowFacts | None:
        return None if self._sent is None else self.facts

    def shrink(self, context: AgentContext, error: LLMError, usage: LLMUsage) -> bool:
        """The last request failed. True if that was for its size, and the next `fit` gives a smaller one."""
        if not isinstance(error, ContextOverflowError) and not _filled_a_window(usage):
            return False
        failed = self._sent or self._measure(context) + self._sums[-1]
        if (said := complaint_of(error)).window:
            self.facts = evolve(self.facts, stated=said.window)
            ratio = said.tokens / failed if said.tokens else said.window / failed / _AFTER_AN_OVERFLOW
            self._trial = evolve(self._trial, stated=said.window, ratio=round(max(ratio, self._trial.ratio), 2))
        if (self._budget() or failed) > failed * _MARGIN:
            self._trial = evolve(self._trial, ceiling=int(failed * _AFTER_AN_OVERFLOW))
        try:
            self.fit(context)
        except ContextOverflowError:
            return False
        return (self._sent or 0) < failed


def _filled_a_window(usage: LLMUsage) -> bool:
    """A prompt that just fits leaves a reasoning model no room to answer, and the server reports only a cut reply.

    That would repeat for good, as a failed run adds nothing to history. Its sign is a total that is a window's size.
    """
    total = usage.input_tokens + usage.output_tokens
    return 0 < usage.output_tokens < usage.input_tokens and total > 1000 and (total + 2) % 1024 <= 4


def _blank(message: Message) -> Message:
    if not isinstance(message, ToolResultMessage) or message_units(message) <= _BLANK_UNITS:
        return message
    return sealed(evolve(message, content=_LEFT_OUT, details=None))


_BLANK_UNITS = _MESSAGE_UNITS + text_units(_LEFT_OUT)


def _shortened(message: Message, units: int) -> Message:
    if message_units(message) <= units:
        return message
    text, room = message.text, units - _MESSAGE_UNITS - text_units(_CUT) - 2
    length = bisect_left(range(len(text) + 1), room, key=lambda end: text_units(text[:end])) - 1
    return sealed(evolve(message, content=text[:length] + _CUT)) if length > 0 else _blank(message)
