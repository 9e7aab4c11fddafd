"""How talking to NATS fails."""

from ..errors import AgentError


class NatsError(AgentError):
    """The broker or the other side could not be reached, or refused. The message says if a request may have run."""


class NoRespondersError(NatsError):
    """Nobody listens on the subject."""


class RefusedError(NatsError):
    """Trying again cannot help: a wrong password, a subject that is not allowed, a closed connection."""


class TooLargeError(RefusedError):
    """A message passes the broker's `max_payload`."""
