"""Times a submission on a workload. This is `algoperf run`, as a script that torchrun can start."""

import sys

if __name__ == "__main__":
    from algoperf.cli.main import main

    sys.exit(main(["run", *sys.argv[1:]]))
