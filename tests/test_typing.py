import subprocess
import sys

from tests.support.docs import ROOT

PROGRAM = """
from dataclasses import dataclass
from typing import Any, assert_type

from yiemagent import OpenAIChat, RunContext, YiemAgent, ask_agent, prompt_agent, take_response, tool
from yiemagent.context import chain, select_tools

@dataclass
class Wine:
    name: str

@tool(timeout=5)
def count(name: str, run: RunContext[int]) -> int:
    return assert_type(run.deps, int)

agent = YiemAgent(OpenAIChat("m"), tools=[count, len], prepare_context=chain(select_tools()))
assert_type(count("Rioja", RunContext(deps=1)), int)
assert_type(ask_agent(agent, "?", output_type=Wine).output, Wine)
assert_type(take_response(prompt_agent(agent, "?", output_type=Wine)).output, Wine)
assert_type(take_response(agent).output, Any)
response = ask_agent(agent, "?")
"""


def test_a_checker_infers_the_types_of_output_deps_and_tools():
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "-c", PROGRAM, "--config-file=", "--strict"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
