"""Checking, describing, profiling and summarizing an env."""

__all__: list[str] = []
