from typing import Any

from django.conf import settings
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.db import transaction
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from yiemagent import AgentBusyError, ConflictError, RunContext, YiemAgent, ask_agent, tool
from yiemagent.django import thread_scope
from yiemagent.sessions import Sessions, SQLiteStore


# The user comes from `run.deps` and is no argument, so the model cannot name another.
@tool
def my_orders(run: RunContext[User]) -> list[dict[str, Any]]:
    """List the customer's orders."""
    return list(run.deps.orders.order_by("id").values("id", "wine", "cancelled"))


@tool
def cancel_order(order_id: int, run: RunContext[User]) -> str:
    """Cancel one of the customer's orders."""
    with transaction.atomic():  # each tool commits or rolls back alone, as the conversation will remember it
        order = run.deps.orders.select_for_update().filter(id=order_id).first()
        if order is None:
            raise LookupError(f"the customer has no order {order_id}")
        order.cancelled = True
        order.save()
    return f"Cancelled the {order.wine}."


sessions = Sessions(
    lambda: YiemAgent(settings.SHOP_LLM, tools=[my_orders, cancel_order], thread_scope=thread_scope),
    SQLiteStore(settings.SHOP_CHATS),
)


@login_required
@require_POST
def chat(request: HttpRequest) -> JsonResponse:
    if not (text := request.POST.get("text", "").strip()):
        return JsonResponse({"error": "Say something."}, status=400)
    token = request.POST.get("token", "")[:64] or None  # one for each form shown, so a double click counts once
    try:
        with sessions.open(f"user-{request.user.pk}") as agent:
            return JsonResponse(ask_agent(agent, text, deps=request.user, request_id=token, timeout=120))
    except (AgentBusyError, ConflictError):
        return JsonResponse({"error": "This chat is busy or has moved on. Reload the page."}, status=409)


urlpatterns = [path("chat", chat)]
