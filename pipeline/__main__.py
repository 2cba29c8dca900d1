"""``python -m pipeline``, the same as the ``pipeline`` command."""

import sys

from pipeline.train import main

if __name__ == "__main__":
    sys.exit(main())
