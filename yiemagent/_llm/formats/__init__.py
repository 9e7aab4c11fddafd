"""Requests, in the format of each API."""
