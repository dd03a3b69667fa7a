"""Becomes a device's adbd: `adb_daemon.py STORAGE ADBD`, inside new mount and PID namespaces.

adbd is a root shell without a password. The test's network namespace confines its TCP port, but it also
listens on vsock, which network namespaces do not cover, so a seccomp filter denies it that family first.
"""

import ctypes
import errno
import os
import platform
import socket
import subprocess
import sys

SOCKET_SYSCALL = {"x86_64": 41, "aarch64": 198}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
SYSCALL_NUMBER, FIRST_ARGUMENT = 0, 16
ALLOW, FAIL_WITH = 0x7FFF0000, 0x00050000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, FILTER_MODE = 22, 38, 2


class Instruction(ctypes.Structure):
    _fields_ = (
        ("code", ctypes.c_uint16),
        ("skip_if_true", ctypes.c_uint8),
        ("skip_if_false", ctypes.c_uint8),
        ("operand", ctypes.c_uint32),
    )


class Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_uint16), ("instructions", ctypes.POINTER(Instruction)))


def deny_vsock():
    instructions = (Instruction * 6)(
        (LOAD, 0, 0, SYSCALL_NUMBER),
        (JUMP_IF_EQUAL, 0, 3, SOCKET_SYSCALL[platform.machine()]),
        (LOAD, 0, 0, FIRST_ARGUMENT),
        (JUMP_IF_EQUAL, 0, 1, socket.AF_VSOCK),
        (RETURN, 0, 0, FAIL_WITH | errno.EAFNOSUPPORT),
        (RETURN, 0, 0, ALLOW),
    )
    program = Program(len(instructions), instructions)
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)
    if prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(
        PR_SET_SECCOMP, FILTER_MODE, ctypes.addressof(program), 0, 0
    ):
        sys.exit("seccomp is not available, so adbd stays off")


if __name__ == "__main__":
    storage, adbd = sys.argv[1:]
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this network namespace has more than a loopback interface, so adbd stays off")
    deny_vsock()
    subprocess.run(["mount", "--bind", storage, "/mnt"], check=True)
    os.execv(adbd, [adbd])
