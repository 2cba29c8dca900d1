"""Replay buffers, interaction logs and datasets."""

from pipeline.data.batches import cat, split, stack
from pipeline.data.buffer import ReplayBuffer
from pipeline.data.interactions import InteractionWindows, collate
from pipeline.data.minari import from_minari

__all__ = ["InteractionWindows", "ReplayBuffer", "cat", "collate", "from_minari", "split", "stack"]
