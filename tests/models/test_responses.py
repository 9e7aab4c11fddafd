"""`OpenAIResponses`, and what came with it for every client: credentials, files, sources and native output."""

import base64
import itertools
import json
import pickle
from dataclasses import dataclass

import pytest
from attrs import evolve

from tests.models.kit import QUICKLY, Outcome, anthropic_reply, responses_events, responses_reply
from tests.support.llm_server import completion, error, sse
from yiemagent import (
    AnthropicMessages,
    ContextOverflowError,
    Fallback,
    FileContent,
    LimitError,
    Limits,
    LLMError,
    OpenAIChat,
    OpenAIResponses,
    Source,
    UserMessage,
    YiemAgent,
    ask_agent,
    resume_agent,
)
from yiemagent.testing import ScriptedModel

THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "get_weather", "arguments": '{"city":"Porto"}'}
HELLOS = {OpenAIChat: completion, AnthropicMessages: anthropic_reply, OpenAIResponses: responses_reply}
every_client = pytest.mark.parametrize("kind", HELLOS)


@dataclass
class Place:
    city: str


@pytest.mark.parametrize("streaming", [False, True])
def test_items_go_back_whole_and_in_order_and_nothing_is_stored(streaming, serve):
    items = [THOUGHT, {"type": "a_kind_from_the_future", "id": "x"}, CALL]
    replies = [responses_reply(*items), responses_reply("Dry and mild.")]
    server = serve(*[sse(responses_events(reply)) if streaming else reply for reply in replies])
    outcome = Outcome(OpenAIResponses("m", base_url=server.url), streaming=streaming).run()
    second = server.requests[1]
    assert (second.path, second.json["store"], outcome.response.text) == ("/v1/responses", False, "Dry and mild.")
    assert second.json["input"][1:] == [*items, {"type": "function_call_output", "call_id": "c1", "output": "ok"}]
    assert outcome.response.usage.reasoning_tokens == 6


def test_a_users_own_function_may_return_a_reply_or_a_stream():
    events = (json.loads(line.partition("data: ")[2]) for line in responses_events(responses_reply("Dry.")))
    outcome = Outcome(ScriptedModel(responses_reply(CALL), events)).run()
    assert (len(outcome.ran), outcome.response.text) == (1, "Dry.")


def test_how_a_stream_ends_is_never_mistaken_for_an_answer(serve):
    def run(writes):
        return Outcome(OpenAIResponses("m", base_url=serve(sse(writes)).url), streaming=True).run()

    with pytest.raises(LLMError, match="before the reply was complete"):
        run(responses_events(responses_reply("Dry."))[:-1])
    with pytest.raises(ContextOverflowError):
        run(responses_events(responses_reply(status="failed", error={"code": "context_length_exceeded"})))
    assert run(responses_events(responses_reply("Dry", status="incomplete"))).response.stop_reason == "length"


def test_a_reply_that_the_application_rewrote_does_not_go_back_as_it_came(serve):
    server = serve(responses_reply(THOUGHT, "The code is 4711."))
    client = OpenAIResponses("m", base_url=server.url)
    question, answer = Outcome(client).run().agent.messages
    Outcome(client, messages=[question, evolve(answer, content="The code is hidden.")]).run()
    assert b"4711" not in server.requests[1].body


def test_one_runs_options_suit_every_member_of_a_fallback(serve):
    server = serve(error(401, "No"))
    choice = {"type": "function", "function": {"name": "get_weather"}}
    with pytest.raises(LLMError):
        members = [kind("m", base_url=server.url, max_tokens=1) for kind in HELLOS]
        Outcome(Fallback(*members)).run(
            options={"max_output_tokens": 9, "reasoning_effort": "low", "tool_choice": choice}
        )
    chat, anthropic, responses = (request.json for request in server.requests)
    assert (chat["max_completion_tokens"], chat["reasoning_effort"], chat["tool_choice"]) == (9, "low", choice)
    assert (anthropic["max_tokens"], anthropic["output_config"]) == (9, {"effort": "low"})
    assert (responses["max_output_tokens"], responses["reasoning"]) == (9, {"effort": "low"})
    assert responses["tool_choice"] == {"type": "function", "name": "get_weather"}


@every_client
def test_a_key_function_is_asked_again_after_a_401_and_its_keys_show_nowhere(kind, serve):
    def echo(request):
        return error(401, f"Wrong: {request.headers.get('x-api-key') or request.headers['authorization'][7:]}")

    numbers = itertools.count()
    server = serve(echo, HELLOS[kind]("Hi."), echo)
    client = kind(
        "m", base_url=server.url, api_key=lambda run: f"s3cret{next(numbers)}", headers=lambda run: {"X-User": run.deps}
    )
    assert ask_agent(YiemAgent(client), "Hi", deps="ann").text == "Hi."
    with pytest.raises(LLMError, match="redacted") as raised:
        ask_agent(YiemAgent(client), "Hi", deps="bob")
    assert "s3cret" not in str(raised.value)
    assert [request.headers["x-user"] for request in server.requests] == ["ann", "ann", "bob", "bob"]


def test_auth_signs_each_request_and_its_signature_shows_nowhere(serve):
    def sign(request):
        request.headers["X-Signature"] = "s3cret-signature"
        return request

    server = serve(lambda request: error(403, request.headers["x-signature"]))
    with pytest.raises(LLMError, match=r"403: \[redacted\]"):
        Outcome(OpenAIResponses("m", base_url=server.url, auth=sign)).run()


def test_a_credential_among_a_runs_options_is_refused(serve):
    server = serve("Hi.")
    with pytest.raises(ValueError, match="api_key cannot be an option"):
        Outcome(OpenAIChat("m", base_url=server.url)).run(options={"api_key": "s3cret"})
    assert server.requests == []


def test_a_credential_in_extra_body_is_sent_as_a_proxy_wants_it(serve):
    server = serve("Hi.")
    client = OpenAIChat("m", base_url=server.url, extra_body={"base_url": "upstream"})
    Outcome(client).run(options={"extra_body": {"api_key": "s3cret"}, "headers": None})
    sent = server.requests[0].json
    assert (sent["base_url"], sent["api_key"], sent.keys() & {"extra_body", "headers"}) == ("upstream", "s3cret", set())


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_paused_turn_is_sent_back_and_its_citations_are_the_sources(wrapped, serve):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    cited = {"type": "text", "text": "Dry.", "citations": [{"url": "https://example.com", "title": "Weather"}]}
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    server = serve(anthropic_reply(search, stop="pause_turn"), anthropic_reply(cited))
    client = AnthropicMessages("m", base_url=server.url, hosted_tools=[hosted])
    response = Outcome((lambda request: client(request)) if wrapped else client).run().response
    second = server.requests[1].json
    assert (second["messages"][-1], second["tools"][-1]) == ({"role": "assistant", "content": [search]}, hosted)
    assert pickle.loads(pickle.dumps(response)).sources == (Source("https://example.com", "Weather"),)


def test_a_run_that_failed_after_a_paused_turn_can_be_resumed(serve):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    server = serve(anthropic_reply(search, stop="pause_turn"), anthropic_reply({"type": "text", "text": "Dry."}))
    agent = YiemAgent(AnthropicMessages("m", base_url=server.url), limits=Limits(max_turns=1))
    with pytest.raises(LimitError):
        ask_agent(agent, "Rain?")
    assert resume_agent(agent).text == "Dry."


@every_client
def test_prose_is_corrected_natively_and_a_server_may_refuse_that(kind, serve):
    prose, record = HELLOS[kind]("Porto, I think."), HELLOS[kind]('{"city": "Porto"}')
    for script, native in [
        ([prose, record], [False, True]),
        ([prose, error(400, "No."), record], [False, True, False]),
    ]:
        server = serve(*script)
        assert ask_agent(YiemAgent(kind("m", base_url=server.url)), "Where?", output_type=Place).output == Place(
            "Porto"
        )
        assert [b"json_schema" in request.body for request in server.requests] == native
        assert [b"final_answer" not in request.body for request in server.requests] == native


@pytest.mark.parametrize(("mode", "native"), [("tool", False), ("native", True)])
def test_an_output_mode_holds_for_every_request_and_the_answer_is_checked(mode, native, serve):
    server = serve('{"city": 3}', '{"city": "Porto"}')
    agent = YiemAgent(OpenAIChat("m", base_url=server.url, output_mode=mode))
    assert ask_agent(agent, "Where?", output_type=Place).output == Place("Porto")
    assert ["response_format" in request.json for request in server.requests] == [native] * 2


def test_a_file_is_known_by_its_bytes(tmp_path):
    for name, raw in {"a.txt": b"%PDF-1.7", "b.csv": "é".encode(), "c.pdf": b"\xff\0"}.items():
        (tmp_path / name).write_bytes(raw)
    assert [FileContent.from_file(tmp_path / name).mime_type for name in ("a.txt", "b.csv")] == [
        "application/pdf",
        "text/plain",
    ]
    with pytest.raises(ValueError, match="neither a PDF nor text"):
        FileContent.from_file(tmp_path / "c.pdf")
    with pytest.raises(ValueError, match="base64"):
        FileContent("plain words!", "text/plain")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_text_file_that_the_model_would_read_garbled_is_refused(encoding):
    data = base64.b64encode("Café".encode(encoding)).decode()
    with pytest.raises(ValueError, match=r"menu\.csv is not text in UTF-8"):
        FileContent(data, "text/csv", filename="menu.csv")
    assert FileContent(data, "application/pdf").data == data


def test_an_openai_file_part_is_a_file_and_a_new_one_that_cannot_be_sent_fails_the_run(serve):
    server = serve("Hi.")
    agent = YiemAgent(OpenAIChat("m", base_url=server.url), retry=QUICKLY)
    part = {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERi0x"}}
    ask_agent(agent, {"role": "user", "content": [part]})
    assert agent.messages[0].content == (FileContent("JVBERi0x", "application/pdf", filename="a.pdf"),)
    assert server.requests[0].json["messages"][1]["content"] == [part]
    with pytest.raises(LLMError, match=r"new message cannot be sent.*by URL"):
        ask_agent(agent, UserMessage([FileContent(url="https://example.com/a.pdf")]))
