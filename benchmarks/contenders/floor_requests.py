import requests

from . import New, Tool
from ._loop import HEADERS, loop


def build(url: str, tools: list[Tool]) -> New:
    session = requests.Session()
    ask = loop(
        lambda body: session.post(f"{url}/chat/completions", json=body, headers=HEADERS, timeout=60).json(), tools
    )
    return lambda: ask
