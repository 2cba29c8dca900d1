"""Chains as JSON and as state dicts, and what earlier releases stored."""

__all__: list[str] = []
