"""Runs a program once per rank, in the network namespace that `unshare` has just made.

Usage: launch.py OUTER_NAMESPACE PROGRAM RANKS FOLDER. With no ranks it only proves the namespace.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

SET_INTERFACE_FLAGS, UP = 0x8914, 1


def main(outer, program, ranks, folder):
    if os.readlink("/proc/self/ns/net") == outer:
        sys.exit("this is not a new network namespace")
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    commands = [[sys.executable, program, str(rank), folder] for rank in range(int(ranks))]
    processes = [subprocess.Popen(command) for command in commands]
    try:
        for _ in processes:
            if os.wait()[1]:
                sys.exit("a rank failed")
    finally:
        for process in processes:  # a rank would wait for a dead peer for ever
            process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
