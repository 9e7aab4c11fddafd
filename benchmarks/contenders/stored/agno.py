from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat

from .. import SYSTEM, Ask, bill
from . import KEPT, MESSAGES_A_REQUEST


def build(url: str, path: str) -> Ask:
    agent = Agent(
        model=OpenAIChat(id="stub", base_url=url, api_key="stub"),
        tools=[bill],
        instructions=SYSTEM,
        telemetry=False,
        db=SqliteDb(db_file=path),
        add_history_to_context=True,
        num_history_runs=KEPT // MESSAGES_A_REQUEST,
    )
    return lambda prompt: agent.run(prompt, session_id="chat").content
