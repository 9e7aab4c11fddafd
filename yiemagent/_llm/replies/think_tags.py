"""A reply's text, parted as it arrives from the reasoning and the tool calls that a server left in it.

Text is let through at once, except for what may yet turn out to be a tag, and all that follows the start of a call.
"""

import re
from collections.abc import Callable, Mapping

from ...messages import ReasoningContent, TextContent
from ...models import ToolSpec
from .draft import DraftCall, join_surrogates
from .leaked_calls import OPENERS, may_be_bare, read_bare, read_leaked
from .markdown import MARKERS, QuoteTracker

Delta = TextContent | ReasoningContent

# Each tag that opens a thought, and the tag that closes it.
_THINK_TAGS = {
    "<think>": "</think>",  # DeepSeek, Qwen and most others
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
    # What gpt-oss puts between its thought and its answer holds nothing, so it has no closer.
    "<|start|>assistant": "",
    "<|channel|>final<|message|>": "",
}
_THINK_TAG = re.compile("|".join(map(re.escape, _THINK_TAGS)))
_TAG_START = re.compile(r"[<\[◁]")
_SPACE = re.compile(r"\s+")
_ALL_TAGS = (*MARKERS, *_THINK_TAGS, *_THINK_TAGS.values())
# Every proper beginning of a tag. Text that ends in one waits for the next piece.
_PREFIXES = frozenset(tag[:length] for tag in _ALL_TAGS for length in range(1, len(tag)))
_LONGEST = max(map(len, _PREFIXES))
_MAX_TRIES = 4096  # each try may scan the rest of the text


def _settled_length(text: str) -> int:
    """How much of `text` no later piece can make part of a tag or of a longer fence."""
    for start in _TAG_START.finditer(text, max(len(text) - _LONGEST, 0)):
        if text[start.start() :] in _PREFIXES:
            return start.start()
    return max(len(text.rstrip("`~")), len(text) - 64)


class TextReader:
    """Sorts a reply's text into answer, reasoning and tool calls.

    `feed` it each piece and then `finish` it. Both add to `deltas`, which the caller empties. It is in one of four
    states:

    - At the start (`_read_start`), a tag may open a thought, or the reply may be a bare call.
    - In a thought (`_read_thought`), all is reasoning up to the closing tag.
    - In the answer (`_read_text`), text is let through, up to a lone `</think>` or the opener of a call.
    - From such an opener on, all is collected, and `finish` decides whether it was calls or text.

    Some chat templates, such as DeepSeek R1's, put `<think>` into the prompt, so that only a later `</think>` shows the
    start to be reasoning. `may_retract()` says whether text already let through may still be taken back. With
    `hold`, none is let through before that tag or the end.
    """

    def __init__(self, tools: Mapping[str, ToolSpec], may_retract: Callable[[], bool], *, hold: bool = False) -> None:
        self.deltas: list[Delta] = []
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.began_in_thought = False
        self._tools = tools
        self._may_retract = may_retract
        self._hold = hold
        self._quotes = QuoteTracker()
        self._at_start = True
        self._thought_over = False
        self._closing_tag = ""  # the tag that ends the thought which we are in
        self._thought_end = ""  # the last two characters of that thought
        self._pending = ""  # not looked at yet, from `_position` on
        self._position = 0
        self._unsent: list[str] = []  # looked at, and not let through yet
        self._from_call: list[str] = []  # from the first thing that looks like a call

    def think(self, text: str) -> None:
        """Add text that is known to be reasoning."""
        if text:
            self._hold = False
            self.reasoning.append(text)
            self.deltas.append(ReasoningContent(text))

    def feed(self, piece: str, *, last: bool = False) -> None:
        """Take the next piece of text. `last` says that none follows, so that half a tag is only text."""
        if self._from_call:
            self._from_call.append(piece)
            return
        self._pending, self._position = self._pending[self._position :] + piece, 0
        while self._position < len(self._pending) and not self._from_call:
            # Each step returns False once it can go no further without more text.
            step = self._read_thought if self._closing_tag else self._read_start if self._at_start else self._read_text
            if not step(last):
                break

    def finish(self, repeats_parsed: Callable[[DraftCall], bool] | None = None) -> list[DraftCall]:
        """Let the rest of the text through, and return the calls that were found in it.

        If the server parsed calls itself, `repeats_parsed` says whether a call in the text is one of them. Such repeats
        are cut from the text, and no calls are returned.
        """
        self.feed("", last=True)
        calls = self._read_collected(repeats_parsed) if self._from_call else []
        self._say("".join(self._unsent))
        return calls

    def _read_start(self, last: bool) -> bool:
        if space := _SPACE.match(self._pending, self._position):
            self._position = space.end()
            if not self._thought_over:
                self._unsent.append(space[0])
                self._quotes.skip(space[0])
        if tag := _THINK_TAG.match(self._pending, self._position):
            self._closing_tag, self._position, self._unsent, self._hold = _THINK_TAGS[tag[0]], tag.end(), [], False
            return True
        text = self._pending[self._position :]
        bare = text.startswith("{") and may_be_bare(text, self._tools)
        if not text or (not last and (text in _PREFIXES or bare is None)):
            return False
        self._at_start = False
        if bare:
            self._pending, self._position, self._from_call = "", 0, [text]
        return True

    def _read_thought(self, last: bool) -> bool:
        text, start = self._pending, self._position
        found = text.find(self._closing_tag, start)
        self._position = found if found >= 0 else len(text) if last else max(_settled_length(text), start)
        thought = text[start : self._position]
        self.think(thought if self.reasoning else thought.lstrip())
        self._thought_end = (self._thought_end + thought)[-2:]
        if found < 0:
            return False
        self._position += len(self._closing_tag)
        if self._thought_end == " `":  # the thought quotes the tag, and goes on
            self.think(self._closing_tag)
        else:
            self._end_thought()
        self._thought_end = ""
        return True

    def _end_thought(self) -> None:
        self._thought_over, self._hold = True, False
        self._closing_tag, self._unsent = "", []
        self._quotes = QuoteTracker()
        self._at_start = not self.text

    def _read_text(self, last: bool) -> bool:
        text, self._position = self._pending[self._position :], 0
        end = len(text) if last else _settled_length(text)
        at = 0
        while (token := self._quotes.find(text, at, end)) and not self._matters(token[0]):
            self._quotes.skip(token[0])
            at = token.end()
        self._unsent.append(text[: token.start() if token else end])
        if token is None:
            self._pending = text[end:]
            if not last and text[:end].strip():
                self._let_through()
        elif token[0] == "</think>":
            self._pending = text[token.end() :]
            self._take_as_thought()
        else:
            self._pending, self._from_call = "", [text[token.start() :]]
            if not last:
                self._let_through()
        return token is not None

    def _matters(self, token: str) -> bool:
        """A `</think>` matters until a thought has ended, and a call's opener only if tools are on offer."""
        return not self._thought_over if token == "</think>" else bool(self._tools)

    def _let_through(self) -> None:
        """Send on the text so far. Space at its end stays back, as a call may follow. So does half a surrogate pair."""
        if not self._hold:
            text = "".join(self._unsent)
            end = len(text.rstrip()) - ("\ud800" <= text[-1:] <= "\udbff")
            self._unsent = [text[end:]]
            self._say(text[:end])

    def _say(self, text: str) -> None:
        if text:
            self.text.append(text := join_surrogates(text))
            self.deltas.append(TextContent(text))

    def _take_as_thought(self) -> None:
        """A lone `</think>` has come, so what stood before it was reasoning."""
        self.began_in_thought = True
        if self.text and self._may_retract():
            self._unsent[:0] = self.text
            self.text = []
            self.deltas[:] = [delta for delta in self.deltas if isinstance(delta, ReasoningContent)]
        self.think("".join(self._unsent).strip())
        self._end_thought()

    def _read_collected(self, repeats_parsed: Callable[[DraftCall], bool] | None) -> list[DraftCall]:
        """Find the calls in what was collected from the first opener on. The rest becomes text again."""
        text, self._from_call = "".join(self._from_call), []
        calls, at = read_bare(text, self._tools) if text.startswith("{") else ([], 0)
        # Each span is a start, an end, and the calls that are written between them.
        spans = [(0, at, calls)] if calls else []
        for _ in range(_MAX_TRIES):
            if (token := self._quotes.find(text, at, len(text))) is None:
                break
            if token[0] == "</think>" and not self._thought_over:  # so those calls were only considered
                self._unsent.append(text[: token.start()])
                self._take_as_thought()
                self.feed(text[token.end() :], last=True)
                return self._read_collected(repeats_parsed) if self._from_call else []
            calls, end = read_leaked(text, token.start(), self._tools) if token[0] in OPENERS else ([], 0)
            if calls:
                spans.append((token.start(), end, calls))
            self._quotes.skip("\n" if calls else token[0])  # what follows a call counts as the start of a line
            at = max(end, token.end())
        if spans and not self._are_meant(text, spans[0][0], spans[-1][1]):
            spans = []
        wanted = repeats_parsed or (lambda call: call.name in self._tools)
        return self._cut_out(text, [span for span in spans if all(map(wanted, span[2]))], run=repeats_parsed is None)

    def _are_meant(self, text: str, start: int, end: int) -> bool:
        """Calls end a reply or open it. With prose on both sides, or running on from them, they are examples."""
        if not (after := text[end:]).strip():
            return True
        opens = not (self.text or "".join(self._unsent).strip() or text[:start].strip())
        return opens and after.lstrip(" \t\r").startswith("\n")

    def _cut_out(self, text: str, spans: list[tuple[int, int, list[DraftCall]]], *, run: bool) -> list[DraftCall]:
        """Keep the text around `spans` as the answer. Return their calls if they are to `run`."""
        if not spans:
            self._unsent.append(text)
            return []
        first = ("".join(self._unsent) + text[: spans[0][0]]).rstrip()
        starts = [start for start, _, _ in spans[1:]] + [len(text)]
        rest = [part for (_, end, _), start in zip(spans, starts, strict=True) if (part := text[end:start].strip())]
        self._unsent = ["\n".join([first, *rest] if first or self.text else rest)]
        return [call for _, _, calls in spans for call in calls] if run else []
