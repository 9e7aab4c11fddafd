"""Classify wine reviews, 16 at a time, and print one line of JSON for each. Needs `pip install tqdm`.

    OPENAI_BASE_URL=http://127.0.0.1:8080/v1 python examples/classify.py MODEL reviews.txt

The file has one review on each line; without a file, reviews come from standard input. A review that fails gets a
line with its error, the others go on, and the exit status is 1. Progress and the total cost go to standard error.

For a long job, give --output. Each verdict is added to that file as soon as it is known, and errors go to standard
error. After Ctrl-C, a crash or some failures, the same command does only the reviews that the file still lacks.
"""

import argparse
import json
import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

from tqdm import tqdm

from yiemagent import (
    AbortedError,
    AgentError,
    LLMError,
    LLMModel,
    LLMUsage,
    ModelCost,
    OpenAIChat,
    OpenAIResponses,
    Response,
    RunContext,
    YiemAgent,
    ask_agent,
)

AT_A_TIME = 16
GIVE_UP_AFTER = 50  # failures of the server in a row: a wrong key should not be tried 10,000 times
ROW_START = b'{"review": '


@dataclass
class Verdict:
    """What a customer's review says."""

    sentiment: Literal["positive", "neutral", "negative"]
    topic: Literal["taste", "price", "delivery", "other"]
    needs_reply: Annotated[bool, "Whether the shop should write to this customer."]


def classify(model: Callable[..., Any], review: str, job: RunContext) -> Response[Verdict] | AgentError:
    # An agent is one conversation, so each review gets its own. They share the client and its connections.
    agent = YiemAgent(model, system_prompt="Classify the review that a wine shop's customer wrote.")
    try:
        return ask_agent(agent, review, output_type=Verdict, parent=job)  # so that one abort ends them all
    except AgentError as error:
        return error


def paced(model: Callable[..., Any], per_minute: float) -> Callable[..., Any]:
    """The model, with its requests evenly spaced. Retries and corrections are requests too."""
    lock, next_slot = threading.Lock(), 0.0

    def call(request: dict[str, Any], run: RunContext) -> Any:
        nonlocal next_slot
        with lock:
            slot = max(next_slot, time.monotonic())
            next_slot = slot + 60 / per_minute
        if run.signal.wait(max(slot - time.monotonic(), 0)):
            raise AbortedError("The job was stopped.")
        return model(request, run=run)

    return call


class Report:
    """Writes the outcomes and keeps the totals. Only workers call `add`, so Ctrl-C cannot cut a line in half."""

    def __init__(self, file: BinaryIO | None, bar: Any) -> None:
        self.done = self.failed = self.server_failures_in_a_row = 0
        self.usage, self.cost = LLMUsage(), 0.0
        self._file, self._bar = file, bar
        self._lock = threading.Lock()
        self._unprinted: dict[int, dict[str, Any]] = {}  # standard output keeps the order of the input
        self._next_to_print = 0

    def add(self, position: int, review: str, outcome: Response[Verdict] | AgentError) -> None:
        with self._lock:
            self.usage += outcome.usage
            self.cost += outcome.cost or 0
            if isinstance(outcome, AbortedError):
                return
            if isinstance(outcome, AgentError):
                self.failed += 1
                self._write(position, {"review": review, "error": str(outcome)})
            else:
                self.done += 1
                self._write(position, {"review": review, **asdict(outcome.output)})
            self.server_failures_in_a_row = self.server_failures_in_a_row + 1 if isinstance(outcome, LLMError) else 0
            self._bar.set_postfix(failed=self.failed, refresh=False)
            self._bar.update()

    def _write(self, position: int, row: dict[str, Any]) -> None:
        if self._file is None:
            self._unprinted[position] = row
            while self._next_to_print in self._unprinted:
                write_row(sys.stdout.buffer, self._unprinted.pop(self._next_to_print))
                self._next_to_print += 1
        else:
            write_row(sys.stderr.buffer if "error" in row else self._file, row)

    def print_the_rest(self) -> None:
        """After a stop: the verdicts that were waiting behind an unfinished one. They are paid for."""
        for position in sorted(self._unprinted):
            write_row(sys.stdout.buffer, self._unprinted.pop(position))


def write_row(file: BinaryIO, row: dict[str, Any]) -> None:
    # JSON is UTF-8, whatever the locale. The only text that cannot be, a lone surrogate, goes as its escape.
    line = json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    with ExitStack() as stack:
        if file.isatty() or file is sys.stderr.buffer:  # the bar makes way
            stack.enter_context(tqdm.external_write_mode())
            sys.stderr.flush()
        file.write(line)
        file.flush()


def read_reviews(data: bytes) -> list[str]:
    reviews = []
    for number, line in enumerate(data.splitlines(), 1):
        try:
            review = line.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise ValueError(f"line {number} of the reviews is not UTF-8 text; save the file as UTF-8") from None
        if "\0" in review:
            raise ValueError(f"line {number} of the reviews has a NUL character, as UTF-16 does; save it as UTF-8 text")
        if review:
            reviews.append(review)
    return reviews


def read_done(file: BinaryIO) -> Counter[str]:
    """How often each review has a verdict in the output file, which is left ready for more."""
    file.seek(0)
    lines = file.readlines()
    done: Counter[str] = Counter()
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else {}
            if row and "error" not in row:
                done[row["review"]] += 1
        except (ValueError, KeyError, TypeError):
            if line.endswith(b"\n") or not ROW_START.startswith(line[: len(ROW_START)]):
                raise ValueError(f"line {number} of {file.name} is no verdict; mend it, or use another file") from None
            file.truncate(file.tell() - len(line))  # a crash cut the last line short
            return done
    if lines and not lines[-1].endswith(b"\n"):
        file.write(b"\n")
    return done


def not_yet_done(reviews: list[str], done: Counter[str]) -> list[str]:
    """Reviews are known by their text, so the input may grow or be sorted between runs."""
    seen: Counter[str] = Counter()
    left = []
    for review in reviews:
        seen[review] += 1
        if seen[review] > done[review]:
            left.append(review)
    return left


def classify_all(model: Callable[..., Any], reviews: list[str], report: Report) -> str | None:
    """Returns why it stopped early, if it did."""
    job, pool = RunContext(), ThreadPoolExecutor(AT_A_TIME)

    def work(position: int, review: str) -> None:
        report.add(position, review, classify(model, review, job))

    try:
        for future in as_completed([pool.submit(work, *each) for each in enumerate(reviews)]):
            future.result()
            if report.server_failures_in_a_row >= GIVE_UP_AFTER:
                return f"the server failed {GIVE_UP_AFTER} reviews in a row"
    except KeyboardInterrupt:
        return "interrupted"
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        job.signal.abort()  # this cuts the requests in flight, so the wait below is short
        pool.shutdown()
    return None


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the model's name")
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text, one review on each line")
    parser.add_argument("--output", type=Path, help="add verdicts to this file, and skip the reviews that it has")
    parser.add_argument("--per-minute", type=float, metavar="N", help="send at most this many requests a minute")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the limit on the length of each reply")
    parser.add_argument("--prices", type=float, nargs=2, metavar=("IN", "OUT"), help="for a million tokens")
    return parser


def make_client(arguments: argparse.Namespace) -> OpenAIChat | OpenAIResponses:
    for flag, value in (("--per-minute", arguments.per_minute), ("--max-tokens", arguments.max_tokens)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{flag} must be more than zero, not {value}")
    if not arguments.model.strip():
        raise ValueError("the model's name is empty")
    model = LLMModel(arguments.model.strip(), cost=ModelCost(*arguments.prices) if arguments.prices else None)
    options = {"max_tokens": arguments.max_tokens} if arguments.max_tokens else {}
    # OpenAI's own models take tools through the Responses API, and other servers speak chat completions.
    client = OpenAIChat if os.environ.get("OPENAI_BASE_URL", "").strip() else OpenAIResponses
    return client(model, timeout=300, **options)


def main() -> int:
    parser = make_parser()
    arguments = parser.parse_intermixed_args()
    with ExitStack() as stack:
        try:
            reviews = read_reviews(arguments.file.read_bytes() if arguments.file else sys.stdin.buffer.read())
            client = stack.enter_context(make_client(arguments))
            output = stack.enter_context(arguments.output.open("a+b")) if arguments.output else None
            left = not_yet_done(reviews, read_done(output)) if output else reviews
        except (OSError, ValueError) as error:
            parser.error(str(error))

        skipped = len(reviews) - len(left)
        seconds = 0.1 if sys.stderr.isatty() else 10  # a log file keeps every redrawing
        bar = stack.enter_context(tqdm(total=len(reviews), initial=skipped, unit="review", mininterval=seconds))
        report = Report(output, bar)
        stopped = classify_all(paced(client, arguments.per_minute) if arguments.per_minute else client, left, report)
        report.print_the_rest()

    tokens = f"{report.usage.input_tokens} tokens in and {report.usage.output_tokens} out"
    cost = f"cost {report.cost:.4f}" if arguments.prices else "give --prices for the cost"
    print(f"{report.done} classified, {report.failed} failed, {skipped} done before; {tokens}; {cost}", file=sys.stderr)
    if stopped:
        print(f"Stopped with {len(left) - report.done - report.failed} left: {stopped}.", file=sys.stderr)
    return 130 if stopped == "interrupted" else int(bool(report.failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:  # while reading the input, or for a second time
        sys.exit(130)
    except OSError as error:  # a full disk, or a pipe that was closed
        sys.exit(f"Could not write the verdicts: {error}")
