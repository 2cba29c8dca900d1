"""Operations on nested batches, and indexing an interaction log."""

import copy

import numpy as np
import torch
from tensordict import TensorDict
from treevalue import FastTreeValue, func_treelize

from benchmarks.timing import OURS, Race
from pipeline.data import InteractionWindows, cat, split, stack

LEVEL = {"TreeValue": 1}


def nested():
    return {"a": torch.randn(2, 3), "x": {"c": torch.randn(2, 6)}}


def joining(ours, join, count, batch_size):
    sources = [nested() for _ in range(count)]
    batches = [TensorDict(source, batch_size) for source in sources]
    trees = [FastTreeValue(source) for source in sources]
    join_trees = func_treelize(subside=True)(join)
    contenders = {
        OURS: lambda: ours(batches),
        "TreeValue": lambda: join_trees(trees),
        "TensorDict": lambda: join(batches),
    }
    torch.testing.assert_close(ours(batches)["x", "c"], join_trees(trees).x.c)
    return Race(f"{join.__name__.capitalize()} {count} nested batches", contenders, LEVEL)


def splitting(count):
    source = {"obs": torch.randn(count, 4, 84, 84), "reward": torch.randn(count, 1)}
    source["action"] = torch.randint(6, (count, 1))
    batch, tree = TensorDict(source, [count]), FastTreeValue(source)
    split_tree = func_treelize(rise=True)(torch.split)
    contenders = {
        OURS: lambda: split(batch, 1),
        "TreeValue": lambda: split_tree(tree, 1),
        "TensorDict": lambda: batch.split(1),
    }
    torch.testing.assert_close(split(batch, 1)[-1]["obs"], split_tree(tree, 1)[-1].obs)
    return Race(f"Split a batch of images into {count}", contenders, LEVEL)


def indexing(events, turns):
    random = np.random.default_rng(0)
    log = {
        "user": random.integers(events // 100, size=events, dtype=np.int32),
        "item": random.integers(50_000, size=events, dtype=np.int32),
        "reward": random.random(events, np.float32),
        "time": random.integers(1_500_000_000, 1_700_000_000, size=events),
    }
    contenders = {
        OURS: lambda: InteractionWindows(log, 10, time="time"),
        "NumPy stable sort": lambda: np.lexsort((log["time"], log["user"])),
    }
    title = f"Index a log of {events:,} events"
    return Race(title, contenders, {"NumPy stable sort": 1 / 3}, turns=turns)


def batch_stack(_):
    return joining(stack, torch.stack, 8, [])


def batch_stack_tenfold(_):
    return joining(stack, torch.stack, 80, [])


def batch_cat(_):
    return joining(cat, torch.cat, 8, [2])


def batch_cat_tenfold(_):
    return joining(cat, torch.cat, 80, [2])


def batch_split(_):
    return splitting(8)


def batch_split_tenfold(_):
    return splitting(80)


def log_index(_):
    return indexing(10_000_000, turns=3)


def log_index_tenfold(_):
    """Needs about 7 GB of memory, so it runs only when it is named."""
    return indexing(100_000_000, turns=1)


# A batch of this library is a plain TensorDict, so the races below report and have no target.
def batch_get(_):
    batch, tree = TensorDict(nested(), [2]), FastTreeValue(nested())
    return Race("Get an entry", {OURS: lambda: batch["a"], "TreeValue": lambda: tree.a})


def batch_set(_):
    batch, tree, value = TensorDict(nested(), [2]), FastTreeValue(nested()), torch.randn(2, 3)

    def ours():
        batch["a"] = value

    def theirs():
        tree.a = value

    return Race("Set an entry", {OURS: ours, "TreeValue": theirs})


def batch_construct(_):
    """TreeValue 1.5 formats each tensor as text while it builds, which is most of its time."""
    source = nested()
    contenders = {OURS: lambda: TensorDict(source, [2]), "TreeValue": lambda: FastTreeValue(source)}
    return Race("Construct a nested batch", contenders)


def batch_deepcopy(_):
    batch, tree = TensorDict(nested(), [2]), FastTreeValue(nested())
    contenders = {OURS: lambda: copy.deepcopy(batch), "TreeValue": lambda: copy.deepcopy(tree)}
    return Race("Deep copy of a nested batch", contenders)


RACES = [
    batch_stack,
    batch_stack_tenfold,
    batch_cat,
    batch_cat_tenfold,
    batch_split,
    batch_split_tenfold,
    batch_get,
    batch_set,
    batch_construct,
    batch_deepcopy,
    log_index,
    log_index_tenfold,
]
