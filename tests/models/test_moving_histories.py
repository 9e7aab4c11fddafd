"""Random conversations move between the three wires and through a store, and every request stays well formed."""

import base64
import itertools
import random

import pytest
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

from tests.models.kit import ONCE, PIXEL, anthropic_reply, responses_reply
from tests.models.test_official_sdks import fits
from tests.support.llm_server import completion
from yiemagent import (
    AgentTool,
    AnthropicMessages,
    FileContent,
    ImageContent,
    OpenAIChat,
    OpenAIResponses,
    UserMessage,
    YiemAgent,
    ask_agent,
)
from yiemagent.sessions import MemoryStore, Sessions

PARTS = [
    ImageContent(PIXEL, "image/png"),
    ImageContent(url="https://example.com/a.png"),
    FileContent(base64.b64encode(b"%PDF-1.7").decode(), "application/pdf"),
    FileContent(base64.b64encode("é,1".encode()).decode(), "text/csv", filename="a.csv"),
]
REMOTE = FileContent(url="https://example.com/a.pdf")


class Provider:
    """Answers at random on any wire. `said` holds, by wire, the blocks of each reply that must come back."""

    def __init__(self, chance):
        self.chance = chance
        self.numbers = itertools.count()
        self.said = {"messages": [], "responses": []}
        self.must_return = []

    def __call__(self, request):
        wire = request.path.rpartition("/")[2]
        self.must_return.append(list(self.said.get(wire, ())))
        calls = self.chance.choice([0, 0, 1, 2])
        if wire == "completions":
            return completion(None if calls else "Fine.", calls=[("look", {})] * calls)
        make = self.anthropic if wire == "messages" else self.responses
        kinds = [*self.chance.choices(["thinking", "hosted", "text"], k=self.chance.randrange(3)), *["call"] * calls]
        self.chance.shuffle(kinds)
        blocks = [block for kind in [*kinds, "text"] for block in make(f"id{next(self.numbers)}")[kind]]
        self.said[wire].append(blocks)
        return anthropic_reply(*blocks) if wire == "messages" else responses_reply(*blocks)

    def anthropic(self, name):
        search = {"type": "server_tool_use", "id": name, "name": "web_search", "input": {}}
        return {
            "thinking": [{"type": "thinking", "thinking": "Hm.", "signature": name}],
            "hosted": [search, {"type": "web_search_tool_result", "tool_use_id": name, "content": []}],
            "text": [{"type": "text", "text": name}],
            "call": [{"type": "tool_use", "id": name, "name": "look", "input": {}}],
        }

    def responses(self, name):
        action = {"type": "search", "query": "wine"}
        return {
            "thinking": [{"type": "reasoning", "id": name, "summary": [], "encrypted_content": name}],
            "hosted": [{"type": "web_search_call", "id": name, "status": "completed", "action": action}],
            "text": responses_reply(name)["output"],
            "call": [{"type": "function_call", "id": name, "call_id": name, "name": "look", "arguments": "{}"}],
        }


def check_chat(request, said):
    assert fits(request, CompletionCreateParamsNonStreaming)
    waiting = []
    for before, message in itertools.pairwise(request["messages"]):
        if message["role"] == "tool":
            assert message["tool_call_id"] == waiting.pop(0) and isinstance(message["content"], str)
            continue
        assert not waiting and (before["role"], message["role"]) != ("tool", "user")
        waiting = [call["id"] for call in message.get("tool_calls", ())]
        for part in message["content"] if isinstance(message["content"], list) else ():
            assert part["type"] != "file" or part["file"]["file_data"].startswith("data:application/pdf")
    assert not waiting


def check_anthropic(request, said):
    assert fits(request, MessageCreateParamsNonStreaming)
    messages = request["messages"]
    assert [each["role"] for each in messages] == ["user", "assistant"] * (len(messages) // 2) + ["user"]
    ids = []
    for reply, answer in zip(messages[1::2], messages[2::2], strict=True):
        calls = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        assert [block["tool_use_id"] for block in answer["content"][: len(calls)]] == calls
        ids += calls
    assert len(set(ids)) == len(ids)
    assert all(blocks in [each["content"] for each in messages] for blocks in said)


def check_responses(request, said):
    assert fits(request, ResponseCreateParamsNonStreaming) and request["store"] is False
    items = request["input"]
    calls, outputs = (
        [each["call_id"] for each in items if each.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    )
    assert calls == outputs and len(set(calls)) == len(calls)
    assert all(items[items.index(blocks[0]) :][: len(blocks)] == blocks for blocks in said)


@pytest.mark.parametrize("seed", range(8))
def test_every_request_fits_the_official_types_and_the_rules_of_its_wire(seed, serve):
    chance = random.Random(seed)
    server = serve(provider := Provider(chance))
    either = {"anyOf": [{"properties": {"a": {"type": "string"}}}, {"properties": {"b": {"type": "array"}}}]}
    look = AgentTool("look", "Look.", either, lambda args: ["Seen.", *chance.sample([*PARTS, REMOTE], 2)])
    clients = [kind("m", base_url=server.url) for kind in (OpenAIChat, AnthropicMessages, OpenAIResponses)]
    sessions = Sessions(lambda client: YiemAgent(client, tools=[look], retry=ONCE), MemoryStore())
    for client in chance.sample(clients * 2, 6):
        with client, sessions.open("s", client=client) as agent:
            ask_agent(agent, UserMessage(["See.", *chance.sample(PARTS, chance.randrange(3))]))
    checks = {"completions": check_chat, "messages": check_anthropic, "responses": check_responses}
    for request, said in zip(server.requests, provider.must_return, strict=True):
        checks[request.path.rpartition("/")[2]](request.json, said)
