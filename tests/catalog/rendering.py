"""Renders a model's templates in the sandbox that workers use."""

from corral.chat.template import ChatTemplate

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Looks up",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def render(jinja, messages=(), **variables):
    return ChatTemplate(jinja).render(messages, variables)


def prompt(model, *turns, **variables):
    """Render a chat with the model's template. Each turn is a message, or a string such as "user: Hi"."""
    messages = [
        dict(zip(("role", "content"), turn.split(": ", 1), strict=True)) if isinstance(turn, str) else turn
        for turn in turns
    ]
    return render(model.settings["chat_template"], messages=messages, **variables)
