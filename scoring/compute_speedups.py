"""Runs `algoperf score`, under the name of one of the reference's scripts."""

import sys

if __name__ == "__main__":
    from algoperf.cli.main import main

    sys.exit(main(["score", *sys.argv[1:]]))
