"""`python -m globalmode`."""

import sys

from globalmode.cli import main

if __name__ == "__main__":
    sys.exit(main())
