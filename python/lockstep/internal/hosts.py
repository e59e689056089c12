"""The names of the cluster's nodes. Each has an address on loopback, and none is looked up."""

import ipaddress
import os
import sys
from collections.abc import Callable
from typing import Any

from lockstep.internal import imports

_FIRST_ADDRESS = ipaddress.IPv4Address("127.1.0.1")

_nodes = {
    name: int(node)
    for name, _, node in (each.rpartition("=") for each in os.environ["LOCKSTEP_HOSTS"].split())
}
# A node's own name comes before its others.
_names = {node: name for name, node in reversed(_nodes.items())}
_by_address = {str(_FIRST_ADDRESS + node): name for node, name in _names.items()}


def own_name() -> str:
    return _names[int(os.environ["LOCKSTEP_NODE"])]


def name_of(host: str) -> str:
    """The node's name for its address, and for the real machine's name that of the first node."""
    is_real = host not in _nodes and host.split(".")[0] == os.uname().nodename.split(".")[0]
    return _names[0] if is_real else _by_address.get(host, host)


def _address_of(host: Any) -> Any:
    if not isinstance(host, str):
        return host
    node = _nodes.get(host, _nodes.get(host.split(".")[0]))
    return host if node is None else str(_FIRST_ADDRESS + node)


def rename() -> None:
    socket = sys.modules["socket"]
    socket.gethostname = own_name  # type: ignore[attr-defined]

    def look_up(usual: Callable[..., Any], host: Any, *arguments: Any, **options: Any) -> Any:
        return usual(_address_of(host), *arguments, **options)

    def describe(usual: Callable[[str], Any], host: str) -> Any:
        address = _address_of(host)
        return (_by_address[address], [], [address]) if address in _by_address else usual(host)

    def use(usual: Callable[..., Any], self: Any, address: Any) -> Any:
        is_internet = self.family == socket.AF_INET and isinstance(address, tuple)
        return usual(self, (_address_of(address[0]), *address[1:]) if is_internet else address)

    for name in ("getaddrinfo", "gethostbyname"):
        imports.wraps(socket, name)(look_up)
    for name in ("gethostbyaddr", "gethostbyname_ex"):
        imports.wraps(socket, name)(describe)
    for name in ("bind", "connect", "connect_ex"):
        imports.wraps(socket.socket, name)(use)
