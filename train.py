"""The same as `hydralm train`."""

import sys

from hydralm.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
