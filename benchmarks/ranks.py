"""Training on one rank and on two, in turns: `python -m benchmarks.ranks`."""

import statistics
import tempfile

from benchmarks.loopback_ranks import started_ranks
from pipeline.train import read_metrics

WORK = {
    "HalfCheetah-v4 at the defaults": (2048, "HalfCheetah-v4"),
    "The same with minibatches of 1,024": (2048, "HalfCheetah-v4 --minibatch-size 1024"),
    "simple_spread at the defaults": (1024, "mpe/simple_spread-v4 --import mpe2"),
}
UPDATES, TURNS = 8, 3


def steps_per_second(count, steps_per_update, options):
    with tempfile.TemporaryDirectory() as folder:
        words = ["-m", "pipeline", "train", *options.split(), "--out", folder]
        with started_ranks(count, [*words, "--steps", count * steps_per_update * UPDATES]) as ranks:
            for rank in ranks:
                errors = rank.communicate(timeout=600)[1]
                assert not rank.returncode, errors
        return statistics.median(row["steps_per_second"] for row in read_metrics(folder))


if __name__ == "__main__":
    for title, work in WORK.items():
        turns = [[steps_per_second(count, *work) for count in (1, 2)] for _ in range(TURNS)]
        one, two = map(statistics.median, zip(*turns))
        print(f"{title}: {one:,.0f} and {two:,.0f} steps a second, {two / one:.2f}x", flush=True)
