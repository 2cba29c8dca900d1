"""The replay buffer: its storage, its sampling and its file."""

from pipeline.data.buffer.replay_buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
