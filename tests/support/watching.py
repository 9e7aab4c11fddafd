"""Reading a stored run's events as a page would."""

from yiemagent import TextDeltaEvent, TurnResetEvent, TurnStartEvent


def text_seen(events):
    """The text on the page at the end, after every reset."""
    turns = [""]
    for event in events:
        if isinstance(event, TurnStartEvent):
            turns.append("")
        elif isinstance(event, TurnResetEvent):
            turns[-1] = ""
        elif isinstance(event, TextDeltaEvent):
            turns[-1] += event.text
    return "".join(turns)
