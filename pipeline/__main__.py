"""The ``pipeline`` command, which is also ``python -m pipeline``."""

import gc
import os
import signal
import sys

_INTERRUPTED = 128 + signal.SIGINT


def run() -> int:
    # There is nothing to save yet, and an import can swallow a KeyboardInterrupt, or crash on it.
    earlier = signal.getsignal(signal.SIGINT)
    if earlier is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    # Importing torch is quicker without the garbage collector, which would find little to free.
    gc.disable()
    from pipeline.train import main

    gc.freeze()
    gc.enable()
    try:
        signal.signal(signal.SIGINT, earlier)
        return main()
    except KeyboardInterrupt:
        return _INTERRUPTED


if __name__ == "__main__":
    sys.exit(run())
