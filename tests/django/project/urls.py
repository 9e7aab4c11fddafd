import os
import threading

from django.conf import settings
from django.contrib import admin
from django.contrib.auth.models import User
from django.db import connection
from django.http import JsonResponse
from django.urls import path

from yiemagent import OpenAIChat, YiemAgent
from yiemagent.django import streaming_response
from yiemagent.sessions import Sessions
from yiemagent.web import sse

closed = []
opened = threading.Event()


def make_agent():
    return YiemAgent(OpenAIChat("m", base_url=os.environ["PROJECT_MODEL"]), thread_scope=settings.CHAT_SCOPE)


sessions = Sessions(make_agent, settings.CHAT_STORE)


def watch(request, chat):
    ticket = sessions.prompt(chat, "go")
    return streaming_response(request, sse(sessions.watch(chat, after=ticket)))


def stream(request, chat):
    return streaming_response(request, sse(sessions.stream(chat, "go")))


def silent(request, name):
    """A body that says whether the view's connection is still open, and then blocks until `release`."""
    User.objects.count()

    def body():
        try:
            yield f"{'closed' if connection.connection is None else 'open'}\n"
            opened.wait(60)
            while True:
                yield "more\n"
        finally:
            closed.append(name)

    kept.append(body())
    return streaming_response(request, kept[-1], {"content-type": "text/plain", "X-Own": "yes"})


kept = []  # so that only a real `close`, and no collection, ends a body


def release(request):
    opened.set()
    return JsonResponse({})


urlpatterns = [
    path("admin/", admin.site.urls),
    path("watch/<chat>", watch),
    path("stream/<chat>", stream),
    path("silent/<name>", silent),
    path("release", release),
    path("closed", lambda request: JsonResponse({"closed": closed, "users": User.objects.count()})),
]
