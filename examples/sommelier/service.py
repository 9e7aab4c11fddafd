"""The sommelier as a NATS service, with one conversation for each sender.

A request is {"sender": ..., "text": ...}, and its reply {"text": ...}. With an "id" of the caller's choosing, it is
safe to send again after a failure. The sender's name is taken on trust, so only the shop's own front end should be
allowed to publish on the subject.

Each message becomes a stored run, so a server keeps nothing of its own. Start as many as you like on one store: one
takes the request, and whichever gets the wake on WORK_SUBJECT answers it.
"""

import json
from collections.abc import Callable
from typing import Any

from yiemagent import YiemAgent, take_response
from yiemagent.nats import NatsConnection, NatsService, NatsTransport
from yiemagent.sessions import Sessions, SQLiteStore

from .model import SYSTEM_PROMPT

SUBJECT = "sommelier.chat"
WORK_SUBJECT = "sommelier.work"


def serve_sommelier(
    connection: NatsConnection, model: Callable[..., Any], store: SQLiteStore, forget_after: float = 30 * 60
) -> NatsService:
    """Returns the service that takes requests. The one that answers them works until the connection is closed."""
    cellar = NatsTransport(connection, "cellar.tools")
    sessions = Sessions(
        lambda: YiemAgent(model, system_prompt=SYSTEM_PROMPT, mcp_server=cellar),
        store,
        wake=lambda sender: connection.publish(WORK_SUBJECT, sender),
    )

    def work(data: bytes) -> None:
        sessions.work(data.decode())

    def answer(data: bytes) -> dict[str, str]:
        match json.loads(data):
            case {"sender": str(sender), "text": str(text), **rest}:
                sessions.expire(forget_after)
                if text.strip(" .!\n").lower() == "new topic":
                    sessions.delete(sender)
                    return {"text": "Of course. What are you looking for?"}
                ticket = sessions.prompt(sender, text, request_id=rest.get("id"), timeout=120)
                return {"text": take_response(ticket, timeout=140).text}
        raise ValueError('a request is {"sender": "...", "text": "..."}')

    connection.serve(WORK_SUBJECT, work)
    sessions.recover()  # what an earlier server left unfinished
    return connection.serve(SUBJECT, answer)
