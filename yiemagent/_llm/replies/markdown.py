"""Tells a tag that a model means from one that it only quotes, as when it explains how tool calls are written."""

import re

from .leaked_calls import OPENERS

# The tags that matter in the middle of a text.
MARKERS = (*OPENERS, "<think>", "</think>")
_TOKEN = re.compile("|".join(["`+", "~{3,}", *map(re.escape, MARKERS)]))


class QuoteTracker:
    """Follows a reply's Markdown far enough to know whether the current position is inside code or a quotation.

    All of the text must pass through `find` or `skip`, in order.
    """

    def __init__(self) -> None:
        self._fence = ""  # the backticks or tildes that opened the block of code that we are in
        self._span = ""  # likewise for code within a line
        self._line = ""  # the start and the end of the current line so far
        self._saw_think_tag = False  # after a `<think>` in mid-text, `</think>` is only its other half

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
        """Move past `text` without looking for tags in it."""
        _, newline, rest = text.rpartition("\n")
        if newline:
            self._line = self._span = ""
        line = self._line + rest
        self._line = line if len(line) <= 80 else line[:8] + line[-72:]

    def _is_meant(self, token: str) -> bool:
        """Whether `token` is a tag that is not quoted, to judge by what stands before it on its line."""
        before = self._line
        if token[0] in "`~":
            self._mark_code(token, starts_line=not before.strip(" \t>-*.0123456789"))
            return False
        if self._fence or self._span:
            return False
        if token == "<think>":
            self._saw_think_tag = True
            return False
        if token == "</think>":
            return not self._saw_think_tag and (not before.strip() or before[-1] not in " \"'“‘(")
        if not before.strip():
            return len(before.expandtabs(4)) < 4  # any further in, it is a code block
        if before.lstrip().startswith(">"):
            return False
        if before[-1] == ":" or (before[-1].isascii() and before[-1].isalnum()):  # prose would set a quotation off
            return True
        return before.rstrip()[-1] in ".!?。！？" and not before.rstrip().endswith(("e.g.", "i.e."))

    def _mark_code(self, run: str, *, starts_line: bool) -> None:
        """Open or close a block or span of code at a run of backticks or tildes."""
        if self._fence:
            self._fence = "" if run.startswith(self._fence) and (starts_line or self._span == run) else self._fence
            self._span = self._span if self._fence else ""
        elif self._span:
            self._span = "" if run == self._span else self._span
        elif len(run) >= 3 and (starts_line or run[0] == "`"):
            self._fence = self._span = run  # the span lets it close on the line that opened it
        elif run[0] == "`":
            self._span = run
