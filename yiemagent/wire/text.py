"""A reply's text, parted as it arrives from the reasoning and the tool calls that a server left in it.

Text is let through at once, except for what may yet turn out to be a tag, and all that follows the start of a call.
"""

import re
from collections.abc import Callable, Mapping

from ..messages import ReasoningContent, TextContent
from ..models import ToolSpec
from .draft import DraftCall
from .leaked import OPENERS, read_leaked

Delta = TextContent | ReasoningContent

_THINK_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}
_MARKERS = (*OPENERS, "<think>", "</think>")
_TOKEN = re.compile("|".join(["`+", "~{3,}", *map(re.escape, _MARKERS)]))
_PREFIXES = frozenset(
    tag[:length] for tag in (*_MARKERS, *_THINK_TAGS, *_THINK_TAGS.values()) for length in range(1, len(tag))
)
_LONGEST = max(map(len, _PREFIXES))
_MAX_TRIES = 4096  # each try may scan the rest of the text


def _settled(text: str) -> int:
    """How much of `text` no later piece can make part of a tag or of a longer fence."""
    start = max(text.rfind("<", -_LONGEST), text.rfind("[", -_LONGEST))
    if start >= 0 and text[start:] in _PREFIXES:
        return start
    return max(len(text.rstrip("`~")), len(text) - 64)


class _Prose:
    """Follows Markdown far enough to tell a tag that is meant from one that is quoted."""

    def __init__(self) -> None:
        self._fence = ""
        self._span = ""
        self._line = ""  # the end of the current line so far
        self._mentioned = False

    def find(self, text: str, at: int, end: int) -> re.Match[str] | None:
        """Move on to the next call or lone `</think>` that is not quoted, or else to `end`."""
        for token in _TOKEN.finditer(text, at, end):
            self.skip(text[at : token.start()])
            if self._is_meant(token[0]):
                return token
            self.skip(token[0])
            at = token.end()
        self.skip(text[at:end])
        return None

    def skip(self, text: str) -> None:
        _, newline, rest = text.rpartition("\n")
        if newline:
            self._line = self._span = ""
        self._line = (self._line + rest)[-80:]

    def after_call(self) -> None:
        self._line = ""

    def _is_meant(self, token: str) -> bool:
        before = self._line
        if token[0] in "`~":
            self._mark_code(token, starts_line=not before.strip(" \t>-*.0123456789"))
            return False
        if self._fence or self._span:
            return False
        if token == "<think>":
            self._mentioned = True
            return False
        if token == "</think>":
            return not self._mentioned and (not before.strip() or before[-1] not in " \"'“‘(")
        if not before.strip():
            return len(before.expandtabs(4)) < 4  # any further in, it is a code block
        return before.rstrip()[-1] in ".!?。！？" and not before.rstrip().endswith(("e.g.", "i.e."))

    def _mark_code(self, run: str, *, starts_line: bool) -> None:
        if self._fence:
            self._fence = "" if run.startswith(self._fence) and (starts_line or self._span == run) else self._fence
            self._span = self._span if self._fence else ""
        elif self._span:
            self._span = "" if run == self._span else self._span
        elif len(run) >= 3 and (starts_line or run[0] == "`"):
            self._fence = self._span = run  # the span lets it close on the line that opened it
        elif run[0] == "`":
            self._span = run


class TextReader:
    """`feed` it each piece and `finish` it. Both add to `deltas`, which the caller empties.

    Some templates put `<think>` into the prompt, so that only a later `</think>` shows the start to be reasoning.
    `may_retract()` says whether text already let through may still be taken back. With `wary`, none is let through
    before that tag or the end.
    """

    def __init__(self, tools: Mapping[str, ToolSpec], may_retract: Callable[[], bool], *, wary: bool = False) -> None:
        self.deltas: list[Delta] = []
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.began_in_thought = False
        self._tools = tools
        self._may_retract = may_retract
        self._wary = wary
        self._prose = _Prose()
        self._at_start = True
        self._thought_over = False
        self._closer = ""  # the tag that ends the thought which we are in
        self._pending = ""  # not looked at yet
        self._kept: list[str] = []  # looked at, and not let through yet
        self._held: list[str] = []  # from the first thing that looks like a call

    def think(self, text: str) -> None:
        if text:
            self._wary = False
            self.reasoning.append(text)
            self.deltas.append(ReasoningContent(text))

    def feed(self, piece: str, *, last: bool = False) -> None:
        if self._held:
            self._held.append(piece)
            return
        self._pending += piece
        while self._pending and not self._held:
            step = self._read_thought if self._closer else self._read_start if self._at_start else self._read_text
            if not step(last):
                break

    def finish(self, native: Callable[[DraftCall], bool] | None = None) -> list[DraftCall]:
        """The calls found in the text. If the server parsed calls itself, `native` knows those that repeat one."""
        self.feed("", last=True)
        calls = self._read_held(native) if self._held else []
        self._say("".join(self._kept))
        return calls

    def _read_start(self, last: bool) -> bool:
        text = self._pending.lstrip()
        if space := self._pending[: len(self._pending) - len(text)]:
            self._pending = text
            if not self._thought_over:
                self._kept.append(space)
                self._prose.skip(space)
        if opener := next((tag for tag in _THINK_TAGS if text.startswith(tag)), None):
            self._closer, self._pending, self._kept, self._wary = _THINK_TAGS[opener], text[len(opener) :], [], False
        elif not text or (text in _PREFIXES and not last):
            return False
        else:
            self._at_start = False
        return True

    def _read_thought(self, last: bool) -> bool:
        thought, closer, rest = self._pending.partition(self._closer)
        if not closer and not last:
            thought, rest = thought[: _settled(thought)], thought[_settled(thought) :]
        self.think(thought if self.reasoning else thought.lstrip())
        self._pending = rest
        if closer:
            self._end_thought()
        return bool(closer)

    def _end_thought(self) -> None:
        self._closer, self._thought_over, self._prose, self._kept, self._wary = "", True, _Prose(), [], False
        self._at_start = not self.text

    def _read_text(self, last: bool) -> bool:
        text = self._pending
        end = len(text) if last else _settled(text)
        at = 0
        while (token := self._prose.find(text, at, end)) and not self._matters(token[0]):
            self._prose.skip(token[0])
            at = token.end()
        self._kept.append(text[: token.start() if token else end])
        if token is None:
            self._pending = text[end:]
            if not last and text[:end].strip():
                self._let_through()
        elif token[0] == "</think>":
            self._pending = text[token.end() :]
            self._take_as_thought()
        else:
            self._pending, self._held = "", [text[token.start() :]]
            if not last:
                self._let_through()
        return token is not None

    def _matters(self, token: str) -> bool:
        return not self._thought_over if token == "</think>" else bool(self._tools)

    def _let_through(self) -> None:
        """Space at the end stays back, as a call may follow. So does half of a surrogate pair."""
        if not self._wary:
            text = "".join(self._kept)
            end = len(text.rstrip()) - ("\ud800" <= text[-1:] <= "\udbff")
            self._kept = [text[end:]]
            self._say(text[:end])

    def _say(self, text: str) -> None:
        if text:
            if not text.isascii():
                text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
            self.text.append(text)
            self.deltas.append(TextContent(text))

    def _take_as_thought(self) -> None:
        self.began_in_thought = True
        if self.text and self._may_retract():
            self._kept[:0] = self.text
            self.text = []
            self.deltas[:] = [delta for delta in self.deltas if isinstance(delta, ReasoningContent)]
        self.think("".join(self._kept).strip())
        self._end_thought()

    def _read_held(self, native: Callable[[DraftCall], bool] | None) -> list[DraftCall]:
        text, self._held = "".join(self._held), []
        spans: list[tuple[int, int, list[DraftCall]]] = []
        at = 0
        for _ in range(_MAX_TRIES):
            if (token := self._prose.find(text, at, len(text))) is None:
                break
            if token[0] == "</think>" and not self._thought_over:  # so those calls were only considered
                self._kept.append(text[: token.start()])
                self._take_as_thought()
                self._pending = text[token.end() :]
                self.feed("", last=True)
                return self._read_held(native) if self._held else []
            calls, end = read_leaked(text, token.start(), self._tools) if token[0] in OPENERS else ([], 0)
            if calls:
                spans.append((token.start(), end, calls))
                self._prose.after_call()
            else:
                self._prose.skip(token[0])
            at = max(end, token.end())
        if not spans or not self._are_meant(text, spans[0][0], spans[-1][1]):
            self._kept.append(text)
            return []
        wanted = native or (lambda call: call.name in self._tools)
        return self._cut_out(text, [span for span in spans if all(map(wanted, span[2]))], run=native is None)

    def _are_meant(self, text: str, start: int, end: int) -> bool:
        """Calls end a reply or open it. With prose on both sides, or running on from them, they are on show."""
        if not (after := text[end:]).strip():
            return True
        opens = not (self.text or "".join(self._kept).strip() or text[:start].strip())
        return opens and after.lstrip(" \t\r").startswith("\n")

    def _cut_out(self, text: str, spans: list[tuple[int, int, list[DraftCall]]], *, run: bool) -> list[DraftCall]:
        if not spans:
            self._kept.append(text)
            return []
        first = ("".join(self._kept) + text[: spans[0][0]]).rstrip()
        starts = [start for start, _, _ in spans[1:]] + [len(text)]
        rest = [part for (_, end, _), start in zip(spans, starts, strict=True) if (part := text[end:start].strip())]
        self._kept = ["\n".join([first, *rest] if first or self.text else rest)]
        return [call for _, _, calls in spans for call in calls] if run else []
