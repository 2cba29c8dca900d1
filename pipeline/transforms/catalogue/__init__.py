"""The built-in transforms, in a file for each family."""

__all__: list[str] = []
