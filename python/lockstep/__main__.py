"""The `lockstep` command, which is a compiled program."""

import os
import sys

from lockstep.internal.command import find_command


def main() -> None:
    command = find_command()
    os.execv(command, [command, *sys.argv[1:]])


if __name__ == "__main__":
    main()
