"""One attempt at a model call: the request that goes out, and the reply that comes back. There is no I/O here."""
