import sqlite3
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langchain_core.messages import RemoveMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver

from .. import SYSTEM, Ask, bill
from . import KEPT


@before_model
def drop_old_messages(state: dict[str, Any], runtime: object) -> dict[str, Any] | None:
    *earlier, last = state["messages"]
    if last.type != "human":  # a cut in the middle of a request could part a call from its result
        return None
    return {"messages": [RemoveMessage(id=message.id) for message in earlier[:-KEPT]]}


def build(url: str, path: str) -> Ask:
    model = ChatOpenAI(model="stub", base_url=url, api_key="stub")
    saver = SqliteSaver(sqlite3.connect(path, check_same_thread=False))
    agent = create_agent(model, [bill], system_prompt=SYSTEM, middleware=[drop_old_messages], checkpointer=saver)
    thread = {"configurable": {"thread_id": "chat"}}
    return lambda prompt: agent.invoke({"messages": [("user", prompt)]}, thread)["messages"][-1].content
