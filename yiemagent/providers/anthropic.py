"""The client for Anthropic's Messages API."""

import os

from .._http.endpoint import check_headers
from .._llm.formats.anthropic import ANTHROPIC
from ._over_http import HttpChatClient


class AnthropicMessages(HttpChatClient):
    """An `llm_call` for Anthropic's Messages API, with the arguments of `OpenAIChat`.

    `base_url` and `api_key` default to `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`. The API requires `max_tokens`:
    without that option it is the `LLMModel`'s, or else 8,192 on top of any budget for thinking.
    """

    _wire = ANTHROPIC
    _env_prefix = "ANTHROPIC"
    _default_url = "https://api.anthropic.com"

    def _path(self, base: str) -> str:
        return base.removesuffix("/messages").removesuffix("/v1") + "/v1/messages"

    def _headers_for(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    def _headers_from_env(self) -> dict[str, str]:
        token = os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip()
        return check_headers({"authorization": f"Bearer {token}"} if token else {})
