"""Where pickles of the first release look for ``Keys``."""

from pipeline.engine.protocol import Keys

__all__ = ["Keys"]
