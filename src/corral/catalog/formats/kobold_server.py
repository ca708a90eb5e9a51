"""The keys of a `.kcpps` file that are about the server. They count only where it is the model to serve."""

from dataclasses import dataclass

from corral.catalog import folders
from corral.catalog.keys.documents import read_json
from corral.catalog.keys.entry import ConfigEntry
from corral.catalog.modelfiles import kobold
from corral.core.stamps import stamp

_USUAL_PORT = 5001


@dataclass(frozen=True)
class Server:
    """It has no host: a file may come from anyone, and must not open the server to the network."""

    port: int | None = None
    password: str | None = None


def server_of(model: str) -> Server:
    """Empty, unless `model` is the path of such a file."""
    file = folders.absolute(model)
    if file.suffix.lower() not in kobold.SUFFIXES or not stamp(file):
        return Server()
    keys = read_json(file).keys()
    # The first of these that was changed counts.
    ports = [_port(keys[key]) for key in ("port_param", "port") if key in keys]
    port = min(ports, key=lambda port: port == _USUAL_PORT, default=None)
    return Server(port, keys["password"].text() if "password" in keys else None)


def _port(entry: ConfigEntry) -> int:
    if (port := entry.number()) not in range(2**16):
        raise entry.fault("must be a whole number up to 65535")
    return int(port)
