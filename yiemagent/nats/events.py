"""Events on a subject."""

from .._base.logs import log
from ..events import Event
from ._codec import BodyCodec, Codec
from .connection import NatsConnection, check_connection, check_subject

_LONGEST_KEPT_FIELD = 200  # characters of a field that is kept when an event does not fit


class NatsEventSink:
    """An `event_sink` that publishes each event's `to_dict()` as JSON, in order.

    It never waits and never raises. While the broker is away, events are dropped, with one warning. One that passes
    `max_payload` goes without its large fields, and with `"truncated": true`.
    """

    def __init__(self, connection: NatsConnection, subject: str, *, codec: Codec | None = None) -> None:
        self._connection = check_connection(connection)
        self._subject = check_subject(subject)
        self._codec = BodyCodec(codec)

    def __call__(self, event: Event) -> None:
        try:
            broker, fields = self._connection._broker(), event.to_dict()
            forms = [self._codec.encode(fields)]
            if len(forms[0]) > 1024:
                short = {name: value for name, value in fields.items() if _is_short(value)}
                forms.append(self._codec.encode(short | {"truncated": True}))
            broker.post(self._subject, *forms)
        except Exception:
            log.exception("Could not publish an event on %s", self._subject)

    def __repr__(self) -> str:
        return f"NatsEventSink({self._connection!r}, {self._subject!r})"


def _is_short(value: object) -> bool:
    return len(value) <= _LONGEST_KEPT_FIELD if isinstance(value, str) else not isinstance(value, dict | list)
