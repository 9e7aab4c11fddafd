"""A question that a server asks the user in the middle of a call."""

from typing import Any

from attrs import frozen


@frozen
class Elicitation:
    """A question that an MCP server asks the user in the middle of a call. `MCPClient(on_elicit=...)` gets it.

    All of it is the server's own text, so escape it before you show it.

    - `message` says what the server wants, and why.
    - `schema` is the JSON Schema of a form's values, or None if the question is not a form.
    - `url` is the http or https address that the user is asked to visit, or None if the question is a form.
    """

    message: str
    schema: dict[str, Any] | None = None
    url: str | None = None
