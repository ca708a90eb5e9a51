"""Lets a model answer a question by calling Python functions. It needs a model that was trained on tools.

python examples/tool_loop.py MODEL "How many days are there from today until 2030-01-01?"
"""

import sys
from datetime import date

import corral


def today() -> date:
    """Today's date."""
    return date.today()


def days_between(start: date, end: date) -> int:
    """The number of days from one date to another."""
    return (end - start).days


def main(model: str, question: str) -> None:
    with corral.Engine() as engine:
        reply, messages = engine.act(model, question, [today, days_between], max_rounds=5)
    for message in messages:
        if message["role"] == "tool":
            print("A tool gave", message["content"])
    print(reply.text)


if __name__ == "__main__":
    main(*sys.argv[1:])
