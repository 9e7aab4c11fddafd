"""Events on a subject."""

from .._base.logs import log
from ..events import Event
from ._codec import BodyCodec, Codec
from .connection import NatsConnection, bridge_of, check_connection, check_subject

_ALWAYS_FITS = 1024  # bytes that any broker is taken to accept
_LONGEST_KEPT_FIELD = 200  # characters of a field that is kept when an event does not fit


class NatsEventSink:
    """An `event_sink` that publishes each event's `to_dict()` as JSON on `subject`, in order.

    It never waits and never raises. While the broker is away, events are dropped, with one warning. An event that
    passes the broker's `max_payload` goes without its large fields, and with `"truncated": true`. Events hold tools'
    arguments and results, so limit who may subscribe.

    Subscribers may be showing the text to someone. So, as with a sink of your own, a model call that fails after some
    of its text was published is not tried again, except in a stored run.

    `codec` wraps each body in your own envelope, with the methods `encode(dict) -> bytes` and `decode(bytes) -> dict`.
    If it raises, that is logged and the event is dropped.
    """

    def __init__(self, connection: NatsConnection, subject: str, *, codec: Codec | None = None) -> None:
        self._connection = check_connection(connection)
        self._subject = check_subject(subject)
        self._codec = BodyCodec(codec)

    def __call__(self, event: Event) -> None:
        """Queue one event to be published, and return at once."""
        try:
            fields = event.to_dict()
            versions = [self._codec.encode(fields)]
            if len(versions[0]) > _ALWAYS_FITS:  # the broker's limit is not known until we have connected
                short = {name: value for name, value in fields.items() if _is_short(value)}
                versions.append(self._codec.encode(short | {"truncated": True}))
            bridge_of(self._connection).queue_event(self._subject, versions)
        except Exception:
            log.exception("Could not publish an event on %s", self._subject)

    def __repr__(self) -> str:
        return f"NatsEventSink({self._connection!r}, {self._subject!r})"


def _is_short(value: object) -> bool:
    return len(value) <= _LONGEST_KEPT_FIELD if isinstance(value, str) else not isinstance(value, dict | list)
