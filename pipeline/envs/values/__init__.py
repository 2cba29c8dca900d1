"""Looking at the values that go through a chain."""

__all__: list[str] = []
