"""A link between two network namespaces with a set rate and delay. It needs no netem, which some kernels lack."""

import fcntl
import os
import queue
import struct
import threading
import time
from pathlib import Path

INTERFACE, ADDRESSES = "wan", ("10.8.0.1", "10.8.0.2")
_SET_INTERFACE, _RAW_IP = 0x400454CA, 0x1001


def join_hosts(hosts, megabits, round_trip_seconds):
    """The kernel holds each direction to the rate, and this process delays its packets until it ends."""
    ends = []
    for host, address in zip(hosts, ADDRESSES, strict=True):
        with host.inside():
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
            fcntl.ioctl(ends[-1], _SET_INTERFACE, struct.pack("16sH22x", INTERFACE.encode(), _RAW_IP))
        host.run("ip", "address", "add", f"{address}/24", "dev", INTERFACE)
        host.run("ip", "link", "set", INTERFACE, "mtu", 1420, "txqueuelen", 4000, "up")  # WireGuard's size
        shape = ("rate", f"{megabits}mbit", "burst", "64kb", "latency", "200ms")
        host.run("tc", "qdisc", "add", "dev", INTERFACE, "root", "tbf", *shape)
    for source, sink in (ends, ends[::-1]):
        _carry(source, sink, round_trip_seconds / 2)


def _carry(source, sink, seconds):
    under_way = queue.SimpleQueue()

    def receive():
        while packet := os.read(source, 2048):
            under_way.put((time.monotonic() + seconds, packet))

    def deliver():
        while True:
            due, packet = under_way.get()
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
            os.write(sink, packet)

    for work in (receive, deliver):
        threading.Thread(target=work, daemon=True).start()


def bytes_sent(host):
    """By the kernel's count, with every header."""
    with host.inside():
        lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.partition(":")[2].split()[8]) for line in lines if line.strip().startswith(INTERFACE))
