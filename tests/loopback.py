"""Runs a command in the network namespace that `unshare` has just made, with loopback up.

Usage: loopback.py OUTER_NAMESPACE COMMAND...
"""

import fcntl
import os
import socket
import struct
import sys

SET_INTERFACE_FLAGS, UP = 0x8914, 1

if __name__ == "__main__":
    if os.readlink("/proc/self/ns/net") == sys.argv[1]:
        sys.exit("this is not a new network namespace")
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execvp(sys.argv[2], sys.argv[2:])
