"""A question that a server asks the user in the middle of a call."""

from typing import Any

from attrs import frozen


@frozen
class Elicitation:
    """What `on_elicit` gets. All of it is the server's own text, so escape it before you show it.

    For a form, `schema` is the JSON Schema of the values that the server wants, and `url` is None. Otherwise `schema`
    is None, and the server asks the user to visit `url`.
    """

    message: str
    schema: dict[str, Any] | None = None
    url: str | None = None
