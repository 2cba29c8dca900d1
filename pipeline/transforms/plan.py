"""Where pickles of the first release look for ``Keys``."""

from pipeline.engine.plan import Keys

__all__ = ["Keys"]
