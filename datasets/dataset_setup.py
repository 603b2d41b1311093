"""Runs `algoperf data prepare`, under the name of the reference's script. See docs/data.md."""

import sys

if __name__ == "__main__":
    from algoperf.cli.main import main

    sys.exit(main(["data", "prepare", *sys.argv[1:]]))
