"""The files of a run: its checkpoint, its metrics and their curves."""

__all__: list[str] = []
