"""The clients for OpenAI's two APIs, and for the many servers that speak them."""

from .._llm.formats.responses import RESPONSES
from ._over_http import HttpChatClient


class _OpenAIClient(HttpChatClient):
    _env_prefix = "OPENAI"
    _default_url = "https://api.openai.com/v1"

    def _headers_for(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}


class OpenAIChat(_OpenAIClient):
    """An `llm_call` for any OpenAI-compatible server. Share one among threads and agents; it survives a fork.

    `model` is a name, or an `LLMModel` whose prices and window then apply. `base_url` and `api_key` default to
    `OPENAI_BASE_URL` and `OPENAI_API_KEY`; a local server needs no key. `stream=None` streams only under
    `stream_agent`. `timeout` bounds each request as a whole, in seconds. Other keywords, such as `temperature`,
    go into each request.

    `api_key` and `headers` may be functions of the `RunContext`. They are called on the run's thread for each request,
    and once more after a 401; if one raises, the run fails. `auth`, `verify` and `cert` are as in requests.
    `output_mode` says how an `output_type` is asked for, and `hosted_tools` are tools that the provider runs.
    """

    def _path(self, base: str) -> str:
        return base.removesuffix("/chat/completions") + "/chat/completions"


class OpenAIResponses(_OpenAIClient):
    """An `llm_call` for OpenAI's Responses API, with the arguments of `OpenAIChat`.

    OpenAI's current models take tools only this way. Each request holds the whole history, and unless you pass
    `store=True` it asks the server to keep nothing.
    """

    _wire = RESPONSES

    def _path(self, base: str) -> str:
        return base.removesuffix("/responses") + "/responses"
