"""Running a plan on recorded data."""

__all__: list[str] = []
