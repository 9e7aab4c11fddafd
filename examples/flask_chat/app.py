import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from flask import Flask, Response, abort, render_template, request, session

from examples.sommelier.cellar import Cellar
from yiemagent import AgentBusyError, ApprovalPendingError, ConflictError, RunContext, YiemAgent, resume_agent, tool
from yiemagent.sessions import Sessions, SQLiteStore
from yiemagent.web import sse

PROMPT = "You are a wine shop's sommelier. Search the cellar and check the stock. Order only when asked to."


def create_app(llm: Callable[..., Any], folder: Path, secret_key: str) -> Flask:
    app = Flask(__name__)
    app.config.update(SECRET_KEY=secret_key, SESSION_COOKIE_SAMESITE="Lax", MAX_CONTENT_LENGTH=100_000)
    cellar = Cellar(folder / "cellar.db")

    @tool(needs_approval=True)
    def place_order(name: Annotated[str, "A name from search_wines"], bottles: int, run: RunContext) -> str:
        """Order bottles of a wine."""
        wine = cellar.check_stock(name)
        if not 0 < bottles <= wine["bottles"]:
            raise ValueError(f"order from 1 to {wine['bottles']} bottles")
        with (folder / "orders.txt").open("a") as orders:
            print(run.session_id, bottles, wine["name"], file=orders)
        return f"Ordered {bottles} of {wine['name']}."

    tools = [tool(cellar.search_wines), tool(cellar.check_stock), place_order]
    sessions = Sessions(lambda: YiemAgent(llm, system_prompt=PROMPT, tools=tools), SQLiteStore(folder / "chats.db"))

    def chat_id() -> str:
        """From the signed cookie alone: an id in the request would let anyone open anyone's chat."""
        return session.get("chat") or abort(403)

    def field(name: str, kind: type) -> Any:
        value = request.json.get(name) if isinstance(request.json, dict) else None
        return value if isinstance(value, kind) and str(value).strip() else abort(400, f"{name} is missing")

    def waiting() -> list[dict[str, Any]]:
        return [{"id": each.id, **each.tool_call.arguments} for each in sessions.pending(chat_id())]

    @app.get("/")
    def page() -> str:
        session.setdefault("chat", secrets.token_urlsafe())
        said = [{"role": m.role, "text": m.text} for m in sessions.history(chat_id()) if m.role != "tool" and m.text]
        return render_template("chat.html", saved={"messages": said, "pending": waiting()})

    @app.post("/say")
    def say() -> Response:
        events = sessions.stream(chat_id(), field("text", str), request_id=field("id", str)[:64], wait=2, timeout=120)
        return Response(sse(events), mimetype="text/event-stream", headers={"X-Accel-Buffering": "no"})

    @app.get("/pending")
    def pending() -> dict[str, Any]:
        return {"pending": waiting()}

    @app.post("/decide")
    def decide() -> dict[str, Any]:
        decisions = {key: allowed is True for key, allowed in field("decisions", dict).items()}
        with sessions.open(chat_id()) as agent:
            return {"text": resume_agent(agent, decisions, timeout=120).text}

    @app.errorhandler(AgentBusyError)
    @app.errorhandler(ApprovalPendingError)
    @app.errorhandler(ConflictError)
    def conflict(error: Exception) -> tuple[str, int]:
        return "This chat is busy or has moved on. Reload the page.", 409

    return app
