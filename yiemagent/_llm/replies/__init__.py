"""Replies, whole or streamed, read into one assistant message."""
