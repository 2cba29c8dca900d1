"""Run the benchmarks whose names contain any of the arguments, or all of them."""

import sys
import warnings

import cv2
import torch

from benchmarks import advantages, chains, memory, timing


def main(wanted: list[str]) -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    warnings.simplefilter("ignore")
    jobs = {race.__name__: (timing.run, race) for m in (chains, advantages) for race in m.RACES}
    jobs["memory"] = (memory.main,)
    chosen = [name for name in jobs if not wanted or any(word in name for word in wanted)]
    if not chosen:
        sys.exit(f"No benchmark matches {wanted}. The names are: {', '.join(jobs)}")
    for name in chosen:
        function, *arguments = jobs[name]
        function(*arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
