"""For the opt-in tests against llama.cpp's server with SmolLM2-135M-Instruct and a window of 2,048 tokens.

The model is too small to call tools unprompted. After `HISTORY`, with `get_weather(city)` on offer, `temperature=0`
and `max_tokens=40`, it calls that tool and repeats its result.
"""

import json
import os

import pytest

URL = os.environ.get("YIEMAGENT_TEST_MODEL_URL", "")

needs_real_model = pytest.mark.skipif(not URL, reason="set YIEMAGENT_TEST_MODEL_URL to a llama.cpp server's /v1 URL")


def _exchange(call_id, city, weather):
    function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
    return [
        {"role": "user", "content": f"What's the weather in {city}?"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": call_id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": call_id, "content": weather},
        {"role": "assistant", "content": f"{city}: {weather}."},
    ]


HISTORY = [
    *_exchange("example01", "Paris", "Rain, 9C"),
    *_exchange("example02", "Lima", "Fog, 17C"),
    *_exchange("example03", "Oslo", "Snow, -4C"),
]
