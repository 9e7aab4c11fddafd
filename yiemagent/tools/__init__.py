"""Tools: their definition, their schemas and the three phases of a call."""
