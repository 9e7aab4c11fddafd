"""Steps for `prepare_context=`. Each works alone, `chain` joins several, and any number of agents may share one."""

from .selection import select_tools
from .steps import add_to_system_prompt, chain, forget_old
from .summary import summarize

__all__ = ["add_to_system_prompt", "chain", "forget_old", "select_tools", "summarize"]
