"""The default networks and their distributions."""

__all__: list[str] = []
