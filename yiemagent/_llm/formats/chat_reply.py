"""Whole replies in the chat format, with the variants of compatible servers and of users' own functions."""

from typing import Any

from ..._base.jsonable import to_jsonable
from ..failures import BadReply, ReportedFailure
from ..opaque import CALL_FIELDS, REASONING_FIELDS, SEALED_FIELDS
from ..replies.draft import (
    CUT_OFF,
    USUAL_FINISHES,
    Choice,
    Draft,
    DraftCall,
    as_dict,
    as_list,
    as_text,
    dump_sdk_object,
)
from .request import Json

_MESSAGE_KEYS = ("content", "tool_calls", "function_call", "refusal")


def open_envelope(given: Any, draft: Draft, problem: str) -> Json | None:
    """A reply or a chunk as a dict, once its usage and any failure are read. `problem` is the complaint if it is none.

    Plain text goes straight into the draft, and gives None.
    """
    given = dump_sdk_object(given)
    if isinstance(given, str):
        draft.choice().say(given)
        return None
    if isinstance(given, list) and given and isinstance(given[0], dict) and given[0].get("error"):
        raise ReportedFailure(given[0])  # Gemini wraps its error in a list
    if not isinstance(given, dict):
        raise BadReply(problem, given)
    draft.read_envelope(given)
    return given


def read_reply(reply: Any, draft: Draft) -> None:
    """Read plain text, a chat completion, or a lone message such as Ollama's."""
    if (reply := open_envelope(reply, draft, "returned something that is not a chat reply")) is None:
        return
    if "choices" in reply:
        for position, given in enumerate(as_list(reply["choices"], "choices")):
            read_choice(as_dict(given, "a choice"), draft.choice(position))
        if not draft.choices:
            raise BadReply("sent an empty reply, with no choices", reply, retryable=True)
    elif isinstance(dump_sdk_object(reply.get("message")), dict) or any(key in reply for key in _MESSAGE_KEYS):
        read_choice(reply, draft.choice())
    else:
        raise BadReply("returned something that is not a chat reply", reply)


def read_choice(given: Json, choice: Choice) -> None:
    read_finish(given, choice)
    choice.numbered = bool(given.get("index"))
    if given.get("done") is False:  # Ollama
        raise BadReply("sent a reply that is not finished", given, retryable=True)
    message = given.get("message") or given.get("delta")
    message = given if message is None else as_dict(message, "a message")
    read_words(message, choice)
    calls = as_list(message.get("tool_calls"), "tool calls") or as_list(message.get("function_call"), "calls")
    choice.calls += map(read_call, calls)


def read_finish(given: Json, choice: Choice) -> None:
    """Note why the model stopped, under OpenAI's, Anthropic's or Ollama's name for it."""
    if given.get("error"):
        raise ReportedFailure(given)
    finish = given.get("finish_reason") or given.get("stop_reason") or given.get("done_reason")
    if (native := given.get("native_finish_reason")) and str(native).lower() in CUT_OFF:
        finish = native  # OpenRouter says "tool_calls" of a call that was cut off too
    # Some servers follow "length" or a filter's verdict with a last chunk that says "stop".
    if isinstance(finish, str) and choice.finish not in CUT_OFF:
        finish = finish.lower()
        choice.finish = (choice.finish or finish) if finish in USUAL_FINISHES else finish


def read_words(message: Json, choice: Choice) -> None:
    """The reasoning and content of a message, or of a stream's delta."""
    # A server may give the same reasoning in several fields. All are kept, and only the first is shown.
    said = len(choice.unread)
    for name in REASONING_FIELDS:
        if isinstance(reasoning := message.get(name), str):
            choice.keep(name, reasoning)
            if len(choice.unread) == said:
                choice.say(reasoning, reasoning=True)
    for name in SEALED_FIELDS:
        if sealed := message.get(name):
            choice.keep(name, sealed := to_jsonable(sealed))
            if name == "reasoning_details" and isinstance(sealed, list) and len(choice.unread) == said:
                texts = [part.get("text") or part.get("summary") for part in sealed if isinstance(part, dict)]
                choice.say("".join(text for text in texts if isinstance(text, str)), reasoning=True)
    content = message.get("content")
    for block in [content] if isinstance(content, str) else as_list(content, "content blocks"):
        read_block(block, choice)
    choice.cite(message.get("annotations"))
    if refusal := message.get("refusal"):
        read_block({"type": "refusal", "refusal": refusal}, choice)


def read_block(block: Any, choice: Choice) -> None:
    """Read one block of content. One of an unknown type, such as a citation or a server's own tool, is skipped."""
    block = {"text": block} if isinstance(block, str) else as_dict(block, "a content block")
    kind = block.get("type", "text")
    if kind in ("text", "output_text"):
        choice.say(as_text(block.get("text")))
    elif kind == "refusal":
        choice.refused = True
        choice.say(as_text(block.get("refusal"), "a refusal"))
    elif kind in ("thinking", "redacted_thinking"):
        choice.keep("content", to_jsonable({name: value for name, value in block.items() if value is not None}))
        choice.say(_thinking_text(block.get("thinking") or block.get("text")), reasoning=True)
    elif kind == "reasoning":
        choice.say(_thinking_text(block.get("text") or block.get("reasoning") or block.get("summary")), reasoning=True)
    elif kind == "tool_calls":
        choice.calls += map(read_call, as_list(block.get("tool_calls"), "tool calls"))
    elif kind in ("tool_call", "tool_use"):
        choice.calls.append(read_call(block))


def _thinking_text(thinking: Any) -> str:
    """The text of a block of thinking, which Mistral gives as a list of parts."""
    if not isinstance(thinking, list):
        return as_text(thinking, "reasoning")
    return "".join(as_text(part.get("text") if isinstance(part, dict) else part, "reasoning") for part in thinking)


def read_call(given: Any) -> DraftCall:
    """A call, or a stream's fragment of one, with its name and arguments under `function` or at the top."""
    call = as_dict(given, "a tool call")
    function = as_dict(call.get("function") or call, "a tool call")
    arguments = function.get("arguments")
    if arguments is None:
        arguments = next((function[key] for key in ("input", "parameters", "args") if key in function), None)
    call_id = str(call["id"]) if isinstance(call.get("id"), str) or type(call.get("id")) is int else ""
    name = as_text(function.get("name"), "a tool's name")
    opaque = {key: to_jsonable(call[key]) for key in CALL_FIELDS if call.get(key)}
    return DraftCall(call_id, name, arguments, opaque)
