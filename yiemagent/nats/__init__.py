"""Tools, models and events on NATS, from blocking code."""

from .connection import NatsConnection
from .errors import NatsError
from .events import NatsEventSink
from .llm import NatsLLM
from .service import NatsService
from .tools import NatsTransport, serve_tools

__all__ = ["NatsConnection", "NatsError", "NatsEventSink", "NatsLLM", "NatsService", "NatsTransport", "serve_tools"]
