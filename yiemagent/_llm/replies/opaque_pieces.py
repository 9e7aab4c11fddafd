"""Joins the pieces in which a stream delivers opaque fields, so that they can go back to the server whole."""

from typing import Any

from ..formats.request import Json
from .draft import Choice


def join_opaque(choice: Choice, *, streamed: bool) -> Json:
    """Each opaque field as the server would have sent it in a whole reply."""
    opaque: Json = {}
    for name, pieces in choice.pieces.items():
        if name == "content":
            opaque[name] = _join_blocks(pieces) if streamed else pieces
        elif all(isinstance(piece, str) for piece in pieces):
            opaque[name] = "".join(pieces)
        elif streamed and all(isinstance(piece, list) for piece in pieces):
            opaque[name] = _join_details([part for piece in pieces for part in piece])
        else:
            opaque[name] = pieces[-1]
    return opaque


def _join_blocks(pieces: list[Json]) -> list[Json]:
    """Whole blocks of thinking, from Anthropic's deltas or Mistral's small blocks."""
    groups: list[list[Json]] = []
    for piece in pieces:
        in_parts = isinstance(piece.get("thinking"), list)  # Mistral sends a block for each token
        is_delta = piece["type"].endswith("_delta")  # Anthropic's addition to the block before it
        if groups and (is_delta or (in_parts and isinstance(groups[-1][0].get("thinking"), list))):
            groups[-1].append(piece)
        elif not is_delta:
            groups.append([piece])
    blocks = []
    for group in groups:
        block = dict(group[0])
        if isinstance(block.get("thinking"), list):
            parts = [part for piece in group if isinstance(piece["thinking"], list) for part in piece["thinking"]]
            block["thinking"] = _join_details(parts)
        elif len(group) > 1:
            block |= {name: _join_field(group, name) for name in ("thinking", "signature")}
        blocks.append(block)
    return blocks


def _join_details(parts: list[Any]) -> list[Any]:
    """Join the parts of a list such as OpenRouter's `reasoning_details`.

    Neighbours of one type and index are pieces of one text, and its signature comes with the last of them.
    """
    groups: list[list[Any]] = []
    for part in parts:
        if groups and _continues(groups[-1][-1], part):
            groups[-1].append(part)
        else:
            groups.append([part])
    return [group[0] if len(group) == 1 else _merge_parts(group) for group in groups]


def _continues(last: Any, part: Any) -> bool:
    if not isinstance(last, dict) or not isinstance(part, dict) or last.get("signature"):
        return False
    alike = (part.get("type"), part.get("index")) == (last.get("type"), last.get("index"))
    return alike and part.get("type") in ("text", "thinking", "reasoning.text", "reasoning.summary")


def _merge_parts(group: list[Json]) -> Json:
    merged = group[0] | {name: value for part in group for name, value in part.items() if value}
    return merged | {name: _join_field(group, name) for name in ("text", "summary", "thinking") if merged.get(name)}


def _join_field(group: list[Json], name: str) -> str:
    return "".join([part[name] for part in group if isinstance(part.get(name), str)])
