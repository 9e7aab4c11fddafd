"""Telling the two copies of a message apart from two messages, while we are connected to two nodes."""

from collections import Counter

from nats.aio.msg import Msg


class Overlap:
    """The moment of a move to another node, in which a subscription outside a queue group exists on both.

    A message has no id, so copies are paired by their content: one that comes over both sockets counts once, and one
    that comes twice over the same socket counts twice. Of several that are alike in every byte, one from just before
    the overlap may thus cancel one from just after it. Requests are never alike, as each has its own reply subject.
    """

    def __init__(self, old_client: object) -> None:
        self._old_client = old_client
        self._lead: Counter[int] = Counter()  # by content: how many more came over the old socket than over the new

    def is_copy(self, client: object, receiver: object, message: Msg) -> bool:
        content = hash((receiver, message.subject, message.reply, bytes(message.data)))
        step = 1 if client is self._old_client else -1
        other_was_first = self._lead[content] * step < 0
        self._lead[content] += step
        return other_was_first
