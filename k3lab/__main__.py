"""`python -m k3lab`."""

import sys

from k3lab.cli import main

if __name__ == "__main__":
    sys.exit(main())
