"""A server's limits on connections and on each client's rate."""

import ipaddress
import resource
import threading
from collections import Counter

from prime_common.runtime.rates import RateLimit

DEFAULT_CLIENT_MBPS = 1000.0
MAX_CONNECTIONS = 4096
MAX_CLIENT_CONNECTIONS = 64
_BURST_SECONDS = 0.25
LOCAL = "loopback"
TOO_MANY = b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n"


def client_of(host: str) -> str:
    """An IPv4 address, or an IPv6 /64, because one machine usually has a whole one."""
    address = ipaddress.ip_address(host.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address):
        address = address.ipv4_mapped or address
    if address.is_loopback:
        return LOCAL
    return str(address if address.version == 4 else ipaddress.ip_network((address, 64), strict=False))


class Admission:
    """Loopback may be a reverse proxy with many clients behind it, so the default limits on one client spare it."""

    def __init__(self, client_mbps: float | None) -> None:
        self._client_mbps = client_mbps
        # A connection holds up to two descriptors, and the rest of the process needs some.
        self._capacity = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 2 // 5)
        self._lock = threading.Lock()
        self._connections: Counter[str] = Counter()
        self._sending_seconds = RateLimit(1, _BURST_SECONDS)

    def enter(self, client: str) -> bool:
        with self._lock:
            crowded = client != LOCAL and self._connections[client] >= MAX_CLIENT_CONNECTIONS
            if crowded or self._connections.total() >= self._capacity:
                return False
            self._connections[client] += 1
            return True

    def leave(self, client: str) -> None:
        with self._lock:
            self._connections -= Counter([client])

    def bytes_per_second(self, client: str) -> float | None:
        mbps = self._client_mbps or (None if client == LOCAL else DEFAULT_CLIENT_MBPS)
        return mbps and mbps * 1e6 / 8

    def delay(self, client: str, size: int) -> float:
        """Books `size` bytes, and returns the seconds to wait before they are sent."""
        rate = self.bytes_per_second(client)
        return self._sending_seconds.book(size / rate, client) if rate else 0
