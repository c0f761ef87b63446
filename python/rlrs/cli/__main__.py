"""``python -m rlrs.cli`` is the ``rlrs`` command."""

import sys

from rlrs.cli import main

if __name__ == "__main__":
    sys.exit(main())
