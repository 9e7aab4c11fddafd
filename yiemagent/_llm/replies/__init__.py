"""Replies, whole or streamed, read into one assistant message. Start at `reading.read`.

A wire format's readers collect what the server sent in a `Draft`. Its text passes through `think_tags`, which takes out
reasoning and, with `leaked_calls`, tool calls. `arguments` parses each call's arguments. The files in
tests/models/cases have examples of the oddities that are handled here.
"""
