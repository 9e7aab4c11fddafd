"""The client for OpenAI's chat completions, and for the many servers that speak them."""

from ._over_http import HttpChatClient


class OpenAIChat(HttpChatClient):
    """An `llm_call` for any OpenAI-compatible server. Share one among threads and agents; it survives a fork.

    `model` is a name, or an `LLMModel` whose prices and window then apply. `base_url` and `api_key` default to
    `OPENAI_BASE_URL` and `OPENAI_API_KEY`; a local server needs no key. `stream=None` streams only under
    `stream_agent`. `timeout` bounds each request as a whole, in seconds. Other keywords, such as `temperature`,
    go into each request.
    """

    _env_prefix = "OPENAI"
    _default_url = "https://api.openai.com/v1"

    def _path(self, base: str) -> str:
        return base.removesuffix("/chat/completions") + "/chat/completions"

    def _headers_for(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}
