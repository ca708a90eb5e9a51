"""Ray Serve opens a gRPC port for each replica on every address, even on a node that is bound to loopback."""

from ray.serve._private import replica
from ray.util import get_node_ip_address


def keep_on_loopback() -> None:
    """For a replica's constructor, after which that port opens. A node that others can reach is left as it is."""
    if get_node_ip_address() == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
