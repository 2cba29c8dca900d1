"""Run the benchmarks whose names contain any of the arguments, or all but the largest."""

import argparse
import functools
import sys
import warnings

import cv2
import torch

from benchmarks import (
    advantages,
    agents,
    batches,
    bridges,
    buffers,
    chains,
    datasets,
    memory,
    tensor_training,
    tensors,
    timing,
    training,
    workers,
)
from benchmarks.startup import startup


def main(wanted: list[str], device: torch.device) -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    warnings.simplefilter("ignore")
    modules = (chains, bridges, agents, advantages, buffers, batches, workers, training)
    jobs = {race.__name__: (timing.run, race) for module in modules for race in module.RACES}
    for race in (*tensors.RACES, *tensor_training.RACES):
        jobs[race.__name__] = (timing.run, functools.partial(race, device=device))
    reports = (startup, workers.break_even, *memory.REPORTS, *datasets.REPORTS)
    jobs |= {job.__name__: (job,) for job in reports}
    chosen = [name for name in jobs if not wanted or any(word in name for word in wanted)]
    chosen = [name for name in chosen if name != "log_index_tenfold" or name in wanted]
    if not chosen:
        sys.exit(f"No benchmark matches {wanted}. The names are: {', '.join(jobs)}")
    for name in chosen:
        function, *arguments = jobs[name]
        function(*arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu", help="Where the tensor simulator runs.")
    arguments = parser.parse_args()
    main(arguments.names, torch.empty(0, device=arguments.device).device)
