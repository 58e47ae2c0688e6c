"""Where an island or the lighthouse may listen. torchft has no authentication, and unpickles what a peer sends."""

import socket
from ipaddress import IPv4Address

import psutil

from prime_common.errors import FatalError


def interface_address(name: str) -> str:
    interfaces = psutil.net_if_addrs()
    found = [each.address for each in interfaces.get(name, ()) if each.family == socket.AF_INET]
    if not found:
        raise FatalError(
            f"This host has no interface {name!r} with an IPv4 address. Bring the private network up, "
            f"or set [islands] interface to one of: {', '.join(interfaces)}."
        )
    return require_private(found[0], f"The interface {name}")


def require_private(address: str, whose: str) -> str:
    if (parsed := IPv4Address(address)).is_global or parsed.is_unspecified:
        raise FatalError(
            f"{whose} has the address {address}, which is not private. Whoever reaches an island can run code on it, "
            "so join the islands with WireGuard, as docs/islands.md shows."
        )
    return address
