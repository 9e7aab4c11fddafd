from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    Runner,
    SessionSettings,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

from .. import SYSTEM, Ask, bill
from . import KEPT


def build(url: str, path: str) -> Ask:
    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("stub", AsyncOpenAI(base_url=url, api_key="stub"))
    agent = Agent(name="bench", instructions=SYSTEM, model=model, tools=[function_tool(bill)])
    session = SQLiteSession("chat", path, session_settings=SessionSettings(limit=KEPT))
    return lambda prompt: Runner.run_sync(agent, prompt, session=session).final_output
