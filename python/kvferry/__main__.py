"""The `kvferry` command."""

import os
import signal
import sys

if not __package__ and sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
    # A job's second process runs this file by its path, and must find this very package.
    sys.path[0] = os.path.dirname(sys.path[0])

from kvferry import _native


def main() -> int:
    # Python's own handler would not run until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main([sys.executable, os.path.abspath(__file__)], sys.argv)


if __name__ == "__main__":
    sys.exit(main())
