"""A trained policy with its chain, in Python or as one file."""

__all__: list[str] = []
