"""The ``pipeline`` command."""

__all__: list[str] = []
