"""Each has `build(base_url, path) -> Ask`, which answers in one conversation that is stored in the SQLite file `path`.

Each sends the model only the last `KEPT` or so messages, by its own means.
"""

KEPT = 20
MESSAGES_A_REQUEST = 4  # the question, a call, its result and the answer
