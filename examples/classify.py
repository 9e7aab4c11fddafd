"""Classify wine reviews, 16 at a time, and print one line of JSON for each.

    OPENAI_BASE_URL=http://127.0.0.1:8080/v1 python examples/classify.py MODEL reviews.txt

The file has one review on each line; without a file, reviews come from standard input. A review that fails gets a
line with its error, the others go on, and the exit status is 1.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from yiemagent import AgentError, OpenAIChat, YiemAgent, ask_agent

AT_A_TIME = 16


@dataclass
class Verdict:
    """What a customer's review says."""

    sentiment: Literal["positive", "neutral", "negative"]
    topic: Literal["taste", "price", "delivery", "other"]
    needs_reply: Annotated[bool, "Whether the shop should write to this customer."]


def classify(model: OpenAIChat, review: str) -> dict[str, Any]:
    # An agent is one conversation, so each review gets its own. They share the client and its connections.
    agent = YiemAgent(model, system_prompt="Classify the review that a wine shop's customer wrote.")
    try:
        return {"review": review, **asdict(ask_agent(agent, review, output_type=Verdict, timeout=300).output)}
    except AgentError as error:
        return {"review": review, "error": str(error)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the model's name")
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text, one review on each line")
    arguments = parser.parse_args()
    try:
        lines = (arguments.file.read_bytes() if arguments.file else sys.stdin.buffer.read()).splitlines()
        reviews = [review for line in lines if (review := line.decode("utf-8-sig").strip())]
        model = OpenAIChat(arguments.model)
    except UnicodeDecodeError:
        parser.error("the reviews are not UTF-8 text; save the file as UTF-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    failed = False
    with model, ThreadPoolExecutor(AT_A_TIME) as pool:
        for row in pool.map(lambda review: classify(model, review), reviews):
            # JSON is UTF-8, whatever the locale. The only text that cannot be, a lone surrogate, goes as its escape.
            sys.stdout.buffer.write(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            sys.stdout.buffer.flush()
            failed = failed or "error" in row
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
