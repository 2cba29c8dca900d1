"""The replay buffer: its storage, its sampling and its file."""

__all__: list[str] = []
