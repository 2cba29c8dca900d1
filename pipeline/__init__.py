"""Composable transforms for reinforcement learning, on live envs and on recorded data."""

__all__: list[str] = []
