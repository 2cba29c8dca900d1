"""Pickles of chains from the first release look for ``load_hook`` in this module."""

from pipeline.transforms.base import load_hook

__all__ = ["load_hook"]
