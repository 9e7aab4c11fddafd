"""What `Sessions` needs of a database."""

from typing import Protocol

from ..errors import AgentError


class StoreError(AgentError):
    """The store could not be reached, or holds something that this release cannot read."""


class Store(Protocol):
    """Keeps a list of records and a lease for each conversation. Each method is atomic and safe among threads.

    `holder` is a token that stands for one `open` or one stored run. It holds a conversation until it is released or
    another holder acquires it, even if its lease has run out. Records are ASCII text, and are numbered from 0. A method
    that cannot reach the database raises `StoreError`.

    This is all that `open` and `stream` need. `ExtendedStore` has the rest.
    """

    def acquire(self, session_id: str, holder: str, lease: float) -> bool:
        """Take the conversation for `lease` seconds, unless another's lease still runs. Clears any abort request."""

    def renew(self, session_id: str, holder: str, lease: float) -> bool:
        """Extend the lease. False if `holder` does not hold the conversation."""

    def release(self, session_id: str, holder: str) -> None:
        """End the lease, if it is `holder`'s."""

    def append(self, session_id: str, holder: str, lease: float, index: int, record: str, pending: bool) -> bool:
        """As `renew`, and then durably add record number `index`, unless it is there already.

        `pending` says whether the conversation now waits for an approval.
        """

    def read(self, session_id: str) -> list[str]:
        """The records, in order."""

    def pending_ids(self) -> list[str]:
        """The conversations that wait for an approval, the longest waiting first."""

    def request_abort(self, session_id: str) -> bool:
        """Leave an abort request for the holder. False, with nothing left, if no lease runs."""

    def take_abort(self, session_id: str, holder: str) -> bool:
        """Whether an abort request waits for `holder`. Clears it."""

    def delete(self, session_id: str, holder: str) -> None:
        """Remove the conversation, if `holder` holds it."""

    def expire(self, older_than: float) -> int:
        """Remove the conversations that nobody holds and that got no record for that many seconds; count them."""
