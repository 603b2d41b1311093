"""Runs the command line as `python -m algoperf`."""

import sys

from algoperf.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
