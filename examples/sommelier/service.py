"""The sommelier as a NATS service, with one conversation for each sender.

A request is {"sender": ..., "text": ...}, and its reply {"text": ...}. The sender's name is taken on trust, so only
the shop's own front end should be allowed to publish on the subject.
"""

import json
from collections.abc import Callable
from typing import Any

from yiemagent import YiemAgent, ask_agent
from yiemagent.nats import NatsConnection, NatsService, NatsTransport
from yiemagent.sessions import Sessions, SQLiteStore

from .model import SYSTEM_PROMPT

SUBJECT = "sommelier.chat"


def serve_sommelier(
    connection: NatsConnection, model: Callable[..., Any], store: SQLiteStore, forget_after: float = 30 * 60
) -> NatsService:
    cellar = NatsTransport(connection, "cellar.tools")
    sessions = Sessions(lambda: YiemAgent(model, system_prompt=SYSTEM_PROMPT, mcp_server=cellar), store)

    def answer(data: bytes) -> dict[str, str]:
        match json.loads(data):
            case {"sender": str(sender), "text": str(text)}:
                sessions.expire(forget_after)
                if text.strip(" .!\n").lower() == "new topic":
                    sessions.delete(sender)
                    return {"text": "Of course. What are you looking for?"}
                with sessions.open(sender) as agent:
                    return {"text": ask_agent(agent, text, timeout=120).text}
        raise ValueError('a request is {"sender": "...", "text": "..."}')

    return connection.serve(SUBJECT, answer)
