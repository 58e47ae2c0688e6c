"""The system-call filters of the sandbox and of a sidecar.

Resource limits hold for one process, and the limit on processes does not bind root. So a program may start threads
but no process, and may not make the kinds of memory that the address-space limit leaves out.

Nor may it give up its turn on a core, or wait as `vfork` does. Either looks like a busy machine, which is a fault of
the grader and not a wrong answer.

A sidecar may start processes and listen on its own loopback. It is watched as a whole, and the rest is denied.
"""

import errno
import struct
from collections.abc import Iterable, Mapping

# Numbers on x86_64 and aarch64. None means that the call does not exist there.
_DENIED = {
    "add_key": (248, 217),
    "bpf": (321, 280),
    "fallocate": (285, 47),
    "fork": (57, None),
    "io_uring_setup": (425, 425),
    "keyctl": (250, 219),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "mq_open": (240, 180),
    "msgget": (68, 186),
    "perf_event_open": (298, 241),
    "process_vm_writev": (311, 271),
    "ptrace": (101, 117),
    "request_key": (249, 218),
    "sched_setattr": (314, 274),
    "sched_setscheduler": (144, 119),
    "sched_yield": (24, 124),
    "semget": (64, 190),
    "setpriority": (141, 140),
    "shmget": (29, 194),
    "socket": (41, 198),
    "unshare": (272, 97),
    "userfaultfd": (323, 282),
    "vfork": (58, None),
}
_FOR_SIDECARS = (
    "fallocate",
    "fork",
    "sched_setattr",
    "sched_setscheduler",
    "sched_yield",
    "setpriority",
    "socket",
    "vfork",
)
# Unix, IPv4, IPv6 and netlink. Other kinds may pass a network namespace, as vsock does to a virtual machine's host.
_SOCKET_FAMILIES = (1, 2, 10, 16)
_CLONE_NEWUSER = 0x10000000
MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCHITECTURES = (0xC000003E, 0xC00000B7)
_CLONE, _CLONE3, _CLONE_THREAD, _CLONE_VFORK, _X32_BIT = (56, 220), 435, 0x10000, 0x4000, 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _FIRST_ARGUMENT_OFFSET = 0, 4, 16
_ALLOW, _FAIL_WITH, _KILL = 0x7FFF0000, 0x00050000, 0x80000000

# Classic BPF: the code, the steps to skip if true, the steps to skip if false, and the operand.
_Instruction = tuple[int, int, int, int]
_REFUSE, _PERMIT = (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM), (_RETURN, 0, 0, _ALLOW)
_LOAD_ARGUMENT = (_LOAD, 0, 0, _FIRST_ARGUMENT_OFFSET)


def build_filter(machine: str) -> bytes:
    column = MACHINES.index(machine)
    only_threads = [(_IF_ANY_BIT, 2, 0, _CLONE_VFORK), (_IF_ANY_BIT, 0, 1, _CLONE_THREAD), _PERMIT, _REFUSE]
    return _assemble(column, _DENIED, {_CLONE[column]: only_threads})


def build_sidecar_filter(machine: str) -> bytes:
    column, socket = MACHINES.index(machine), _DENIED["socket"]
    no_namespace = [(_IF_ANY_BIT, 0, 1, _CLONE_NEWUSER), _REFUSE, _PERMIT]
    families = [each for family in _SOCKET_FAMILIES for each in ((_IF_EQUAL, 0, 1, family), _PERMIT)]
    denied = [name for name in _DENIED if name not in _FOR_SIDECARS]
    return _assemble(column, denied, {_CLONE[column]: no_namespace, socket[column]: [*families, _REFUSE]})


def _assemble(column: int, denied: Iterable[str], by_argument: Mapping[int | None, list[_Instruction]]) -> bytes:
    """`by_argument` decides some calls by their first argument."""
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_IF_EQUAL, 1, 0, _AUDIT_ARCHITECTURES[column]),
        (_RETURN, 0, 0, _KILL),
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        (_IF_AT_LEAST, 0, 1, _X32_BIT),
        _REFUSE,
        # A filter cannot read the flags of clone3. On ENOSYS, libc falls back to clone.
        (_IF_EQUAL, 0, 1, _CLONE3),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),
    ]
    decisions = {_DENIED[name][column]: [_REFUSE] for name in denied}
    decisions |= {number: [_LOAD_ARGUMENT, *decision] for number, decision in by_argument.items()}
    for number, decision in decisions.items():
        if number is not None:
            program += [(_IF_EQUAL, 0, len(decision), number), *decision]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in (*program, _PERMIT))
