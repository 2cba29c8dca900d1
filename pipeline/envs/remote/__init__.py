"""Batches of envs that run in other processes, on this machine or on a Ray cluster."""

__all__: list[str] = []
