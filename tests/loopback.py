"""Runs a command in a network namespace that has only loopback, so that Ray can reach nothing else."""

import socket


def confined(*command):
    """Return the command line that runs `command` in a new namespace."""
    setup = 'ip link set lo up && exec "$@"'
    return ["unshare", "--map-root-user", "--net", "sh", "-c", setup, "sh", *map(str, command)]


def is_confined():
    """Say whether loopback is the only network interface that this process has."""
    return all(name == "lo" for _, name in socket.if_nameindex())
