"""The ``pipeline`` command, which is also ``python -m pipeline``."""

import gc
import sys


def run() -> int:
    # Importing torch is quicker without the garbage collector, which would find little to free.
    gc.disable()
    from pipeline.train import main

    gc.freeze()
    gc.enable()
    return main()


if __name__ == "__main__":
    sys.exit(run())
