"""A fit and an epoch on a large dataset. Each contender runs once, in a process of its own."""

import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil
import torch

import pipeline.transforms as T
from benchmarks.timing import OURS
from pipeline.data import ReplayBuffer, from_columns

KEY, FRAMES, BATCH, EPISODE, QUANTILE = "observation", 4, 256, 1000, 0.01
MOST_BATCHES = 2000  # TorchRL is timed on so many, which stand for its whole epoch.


def dataset(steps):
    """Hopper's shapes."""
    generator = np.random.default_rng(0)
    rows = np.arange(steps)
    return from_columns(
        {
            "observations": generator.standard_normal((steps, 11), np.float32),
            "actions": generator.standard_normal((steps, 3), np.float32),
            "rewards": generator.standard_normal(steps, np.float32),
            "terminals": rows % EPISODE == EPISODE - 1,
        }
    )


def ours(data):
    chain = T.Compose(T.RangeNorm([KEY], in_keys_inv=["action"]), T.CatFrames(FRAMES, -1))
    yield chain.fit(data)
    (buffer := ReplayBuffer(len(data), chain, seed=0)).extend(data)
    yield buffer
    yield sum(len(batch) for batch in buffer.minibatches(BATCH))


def torchrl(data):
    """It has no fit, so NumPy finds the range. Its CatFrames takes a slice for each sample."""
    from torchrl import envs
    from torchrl.data import LazyTensorStorage, SliceSampler
    from torchrl.data import ReplayBuffer as TorchRLBuffer

    norms = []
    for keys in [KEY, ("next", KEY)], ["action"]:
        ends = np.quantile(data[keys[0]].numpy(), [QUANTILE, 1 - QUANTILE], axis=0)
        low, high = torch.from_numpy(ends).float()
        norms += [
            envs.ObservationNorm((low + high) / 2, (high - low) / 2, keys, standard_normal=True)
        ]
    yield norms
    frames = envs.CatFrames(FRAMES, -1, [KEY, ("next", KEY)])

    def by_slice(batch):
        return batch.reshape(-1, FRAMES).refine_names(None, "time")

    buffer = TorchRLBuffer(
        storage=LazyTensorStorage(len(data)),
        sampler=SliceSampler(slice_len=FRAMES, end_key=("next", "done"), cache_values=True),
        transform=envs.Compose(*norms, by_slice, frames, lambda batch: batch[:, -1]),
        batch_size=BATCH * FRAMES,
    )
    buffer.extend(data.rename(None))
    assert buffer.sample()[KEY].shape == (BATCH, 11 * FRAMES)
    yield buffer
    yield sum(len(buffer.sample()) for _ in range(min(MOST_BATCHES, len(data) // BATCH)))


def measure(contender, steps):
    """Return the seconds to fit, to store and for an epoch, and the peak of memory."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    list(contender(dataset(2 * EPISODE)))  # Imports and kernels.
    before, peak, is_over = resident(), resident(), threading.Event()

    def watch():  # The system's own peak would be that of the process which started this one.
        nonlocal peak
        while not is_over.wait(0.01):
            peak = max(peak, resident())

    threading.Thread(target=watch, daemon=True).start()
    data = dataset(steps)
    seconds, start = [], time.perf_counter()
    for result in contender(data):  # noqa: B007
        seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
    seconds[-1] *= steps / result
    is_over.set()
    return seconds, peak - before


def resident():
    return psutil.Process().memory_info().rss


def dataset_fit_and_epoch():
    for steps in 1_000_000, 10_000_000:
        print(f"\nA dataset of {steps:,} steps, with ranges and {FRAMES} frames")
        print(f"  {'':<12}{'fit':>10}{'store':>10}{'epoch':>10}{'peak':>12}")
        results = {}
        for name, contender in (OURS, ours), ("TorchRL", torchrl):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                seconds, peak = pool.submit(measure, contender, steps).result()
            results[name] = [*seconds, peak]
            times = "".join(f"{each:8.2f} s" for each in seconds)
            print(f"  {name:<12}{times}{peak / 1e6:9,.0f} MB", flush=True)
        ratios = [theirs / own for own, theirs in zip(*results.values())]
        print(f"  {'ratio':<12}" + "".join(f"{each:9.2f}x" for each in ratios), flush=True)


REPORTS = [dataset_fit_and_epoch]
