"""Resolving a chain into a plan, and running that plan."""

__all__: list[str] = []
