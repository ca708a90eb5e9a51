"""The tool that the scripted model calls, and a reader of named events."""

import json

# With one city, a call is certain once it is open.
OSLO = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


def named_events(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
