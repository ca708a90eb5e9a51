"""Drives a backend in this process, as a worker would."""

from corral.config.options import Options
from corral.core.requests import Generate


def generate(prompt, **options):
    return Generate([prompt], Options(**{"temperature": 0, "max_tokens": 4, "ignore_eos": True} | options))


def steps(backend, *requests):
    """Run the requests to their end, and return the events of each step, each with its request's number."""
    for number, request in enumerate(requests):
        backend.loop.start(number, backend.prepare(request))
    found = []
    while backend.loop.busy:
        found.append(backend.loop.step())
    return found


def usage(backend, request):
    return steps(backend, request)[-1][-1][1].usage
