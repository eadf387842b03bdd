"""`python -m kernelry`."""

import sys

from kernelry.cli import main

if __name__ == "__main__":
    sys.exit(main())
