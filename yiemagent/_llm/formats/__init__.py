"""The wire format of each API, in both directions. Start at `wire.Wire`."""
