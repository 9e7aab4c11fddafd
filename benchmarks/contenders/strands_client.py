import asyncio

from openai import AsyncOpenAI
from strands import Agent, tool
from strands.models.openai import OpenAIModel

from . import SYSTEM, Ask, New, Stream, Tool

clients = []  # kept, as a collected one would try to close its sockets on a loop that has ended


def build(url: str, tools: list[Tool]) -> New:
    wrapped = [tool(t) for t in tools]

    def new() -> Ask:  # a client cannot move between event loops, and each call of an Agent has its own
        clients.append(AsyncOpenAI(base_url=url, api_key="stub"))
        model = OpenAIModel(client=clients[-1], model_id="stub")
        agent = Agent(model=model, tools=wrapped, system_prompt=SYSTEM, callback_handler=None)
        return lambda prompt: str(agent(prompt)).strip()

    return new


def build_streaming(url: str) -> Stream:
    model = OpenAIModel(client=AsyncOpenAI(base_url=url, api_key="stub"), model_id="stub")
    loop = asyncio.new_event_loop()

    async def stream(prompt: str) -> list[str]:
        agent = Agent(model=model, system_prompt=SYSTEM, callback_handler=None)
        return [event["data"] async for event in agent.stream_async(prompt) if "data" in event]

    return lambda prompt: loop.run_until_complete(stream(prompt))
