"""Runs a program once per rank. Usage: launch.py PROGRAM RANKS FOLDER."""

import os
import subprocess
import sys


def main(program, ranks, folder):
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
