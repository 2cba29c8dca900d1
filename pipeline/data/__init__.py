"""Replay buffers, interaction logs and datasets."""

from pipeline.data.batches import cat, split, stack
from pipeline.data.buffer.replay_buffer import ReplayBuffer
from pipeline.data.datasets.interactions import InteractionWindows, collate
from pipeline.data.datasets.minari import from_minari
from pipeline.data.datasets.recordings import from_columns

__all__ = [
    "InteractionWindows",
    "ReplayBuffer",
    "cat",
    "collate",
    "from_columns",
    "from_minari",
    "split",
    "stack",
]
