"""Reads the chunks of a streamed reply into a draft: OpenAI's chat completions, and Ollama's.

The hard part is to tell which call a fragment belongs to. OpenAI gives each call an index, and sends its id and name
once. Compatible servers leave the index out, reuse it, change the id midway or repeat the name, so those functions
weigh all three, and whether the arguments so far are a whole object.
"""

from typing import Any

from ..replies.draft import Choice, Draft, DraftCall, Fragments, as_dict, as_list
from .chat_reply import open_envelope, read_call, read_finish, read_words
from .request import Json

_NOT_YET = (None, "", "null")
_CALL_SIZE = 64  # so that a stream of endless empty calls also meets the size cap


def read_chunk(chunk: Any, draft: Draft) -> None:
    if (chunk := open_envelope(chunk, draft, "streamed something that is not a chunk of a chat reply")) is None:
        return
    if "choices" in chunk:
        for given in as_list(chunk["choices"], "choices"):
            _read_delta(as_dict(given, "a choice"), draft)
    elif "message" in chunk or "delta" in chunk:
        _read_delta(chunk, draft)


def ends_reply(chunk: Any) -> bool:
    """Whether the chunk shows that the model has finished, so that losing the rest of the stream loses no word."""
    if not isinstance(chunk, dict):
        return False
    if isinstance(choices := chunk.get("choices"), list):
        # Some gateways spell "not yet" as a string.
        return any(isinstance(choice, dict) and choice.get("finish_reason") not in _NOT_YET for choice in choices)
    return chunk.get("done") is True


def _read_delta(given: Json, draft: Draft) -> None:
    """Read what one chunk adds to one choice."""
    index = given.get("index")
    choice = draft.choice(index if isinstance(index, int) else 0)
    choice.numbered = bool(index)
    draft.count(given.get("usage"))
    read_finish(given, choice)
    # A server that sends both repeats the whole reply so far in `message`.
    delta = given.get("message") if given.get("delta") is None and not choice.by_delta else given.get("delta")
    if not delta:
        return
    read_words(delta := as_dict(delta, "a delta"), choice)
    choice.by_delta = choice.by_delta or bool(given.get("delta") and (choice.has_text or delta.get("tool_calls")))
    for fragment in as_list(delta.get("tool_calls") or delta.get("function_call") or None, "tool calls"):
        _join_call(as_dict(fragment, "a tool call"), choice, draft)


def _join_call(fragment: Json, choice: Choice, draft: Draft) -> None:
    """Add a fragment to the call that it continues, or start a new call with it."""
    part = read_call(fragment)
    index = fragment.get("index") if isinstance(fragment.get("index"), int | str) else None
    call = _likely_call(part, index, choice)
    if call is None or _starts_another(call, part, numbered=index is not None):
        if not (part.id or part.name or part.arguments):
            return
        call = DraftCall(index=index)
        choice.calls.append(call)
        draft.grow(_CALL_SIZE)
    choice.by_index[index] = call
    call.ids_vary = call.ids_vary or _ids_differ(call, part)
    if part.id and not call.id:
        call.id = part.id
        choice.by_index["id", part.id] = call
    # A name comes in pieces, or again from its start.
    if part.name and part.name != call.name:
        call.name = part.name if part.name.startswith(call.name) else call.name + part.name
    call.opaque.update(part.opaque)
    if isinstance(part.arguments, str):
        _add_arguments(call, part.arguments)
        draft.grow(len(part.arguments) + len(part.name))
    elif part.arguments is not None:
        call.arguments = part.arguments or call.arguments


def _likely_call(part: DraftCall, index: object, choice: Choice) -> DraftCall | None:
    """The call that a fragment belongs to, unless it starts another."""
    by_id, latest = choice.by_index.get(("id", part.id)), choice.calls[-1] if choice.calls else None
    if index is None:
        return by_id or latest
    if call := choice.by_index.get(index):
        return by_id if by_id and call.id != part.id and not part.name else call
    # A server that numbers the fragments, not the calls.
    call = None if part.name else by_id if part.id else latest
    return call if call and not call.is_whole() else None


def _ids_differ(call: DraftCall, part: DraftCall) -> bool:
    return bool(part.id and call.id) and part.id != call.id


def _starts_another(call: DraftCall, part: DraftCall, *, numbered: bool) -> bool:
    """Whether `part` begins a new call and does not continue `call`. `numbered` says that it has an index."""
    if not part.name or not call.name:
        return False
    if part.name != call.name:  # another tool, or else the rest of this one's name
        return _ids_differ(call, part) or not call.is_empty() or (not numbered and bool(part.arguments))
    if _ids_differ(call, part):
        # Some servers give every fragment the name and a new id.
        if not part.arguments:
            return not call.ids_vary
        return _starts_arguments(part.arguments) and (call.is_whole() or not (call.ids_vary or call.is_empty()))
    # The same name, and no id that tells them apart: only a second whole object is a second call.
    if not call.is_whole():
        return False
    if not part.arguments:
        return not numbered and not part.id
    if not _starts_arguments(part.arguments) or call.is_placeholder():
        return False
    return not call.has_written(part.arguments) or not (numbered or part.id)


def _starts_arguments(arguments: Any) -> bool:
    """Whether this looks like the start of a call's arguments, and not like their middle."""
    return not isinstance(arguments, str) or arguments.lstrip().startswith(("{", "null", '"{', "```"))


def _add_arguments(call: DraftCall, text: str) -> None:
    if call.is_placeholder() and text.strip():
        call.fragments = Fragments()
    elif text.startswith("{") and call.is_whole() and (text == "{}" or call.has_written(text)):
        return  # said once more at the end
    if text:
        call.fragments.parts.append(text)
