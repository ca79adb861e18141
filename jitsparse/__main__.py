"""`python -m jitsparse` is the `jitsparse` command."""

import sys

from jitsparse._cli import main

if __name__ == "__main__":
    sys.exit(main())
