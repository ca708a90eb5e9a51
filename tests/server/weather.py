"""The tool that the scripted model calls, and a reader of named events."""

import json

# The schema allows one city only, so the arguments are forced once a tool call has begun.
OSLO = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


def named_events(response):
    """Parse a stream of named server-sent events, and check that each is named after its `type`."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
