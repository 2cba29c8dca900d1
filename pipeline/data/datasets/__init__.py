"""Logs and datasets from elsewhere, as transitions."""

__all__: list[str] = []
