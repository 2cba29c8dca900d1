"""The laws that every transform keeps, as checks to run on your own."""

from pipeline.testing.laws import BrokenLawError, check_transform

__all__ = ["BrokenLawError", "check_transform"]
