import uuid

from yiemagent import OpenAIChat, YiemAgent, ask_agent, tool
from yiemagent.context import forget_old
from yiemagent.sessions import Sessions, SQLiteStore

from .. import SYSTEM, Ask, bill
from . import KEPT


def build(url: str, path: str, *, with_request_ids: bool = False) -> Ask:
    llm, tools, recent = OpenAIChat("stub", base_url=url, api_key="stub"), [tool(bill)], forget_old(KEPT)
    store = SQLiteStore(path)
    sessions = Sessions(lambda: YiemAgent(llm, system_prompt=SYSTEM, tools=tools, prepare_context=recent), store)

    def ask(prompt: str) -> str:
        with sessions.open("chat") as agent:
            return ask_agent(agent, prompt, request_id=uuid.uuid4().hex if with_request_ids else None).text

    return ask
