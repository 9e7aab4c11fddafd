"""The stored form of a conversation: one line of JSON for each step."""

from collections.abc import Iterable

from attrs import evolve
from cattrs.gen import make_dict_unstructure_fn

from .._base.jsonable import from_json, to_compact_json
from .._run.conversation import ConversationState
from .._run.steps import Step
from ..errors import describe
from ..history import converter
from .store import StoreError

RECORD_VERSION = 1


_unstructure = make_dict_unstructure_fn(Step, converter, _cattrs_omit_if_default=True)


def encode(step: Step, index: int) -> str:
    """ASCII, so that NUL and lone surrogates pass through any database."""
    record = {"version": RECORD_VERSION, "index": index, **_unstructure(step)}
    return to_compact_json(record, ensure_ascii=True, allow_nan=True)


def replay(conversation: ConversationState, records: Iterable[str], *, whole: bool = False) -> ConversationState:
    """Apply the records. With `whole`, messages that the agent dropped from its memory stay."""
    for index, record in enumerate(records):
        where = f"Record {index} of conversation {conversation.session_id!r}"
        try:
            data = from_json(record)
            if (version := data.pop("version")) > RECORD_VERSION:
                raise StoreError(
                    f"{where} has format version {version}, and this release reads {RECORD_VERSION}: a newer "
                    "yiemagent wrote it, so upgrade. Nothing was changed."
                )
            if data.pop("index") != index:
                raise LookupError("a record is missing")
            step = converter.structure(data, Step)
            conversation.apply(evolve(step, forget_to=None) if whole and step.forget_to else step)
        except StoreError:
            raise
        except Exception as error:
            advice = "Nothing was changed. Restore it from a backup, or delete the conversation."
            raise StoreError(f"{where} is damaged ({describe(error):.200}). {advice}") from error
    return conversation
