"""What a policy keeps across edits that no fold can follow: `python -m benchmarks.teachers`.

All that it runs are `pipeline` commands. A run that has finished is not repeated.
"""

import argparse
import json
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.learning import pipeline

SEEDS = (3, 4, 5)  # The settings were chosen on seeds 0 and 1.
EPISODES = 20
IMPORTS = ("--import", "examples.edits")
PIXELS = ("--env-kwargs", '{"from_pixels": true}')
TEACHERS = {"HalfCheetah-v5": 1_000_000, "Pendulum-v1": 300_000, "CartPole-v1": 100_000}


class Case(NamedTuple):
    """With ``options`` the student is a new run, and otherwise the teacher's own, edited."""

    env_id: str
    chain: str
    options: tuple[str, ...] = ()
    steps: int = 50_000


CASES = {
    "no_velocities": [Case("HalfCheetah-v5", "no_velocities")],
    "symlog": [Case("HalfCheetah-v5", "symlog")],
    "seven_bins": [Case("HalfCheetah-v5", name) for name in ("seven_bins", "seven_levels")],
    "memory": [Case("Pendulum-v1", "angle_only", ("--memory", "gru"))],
    "pixels": [Case("CartPole-v1", "frames_only", PIXELS, n * 10_000) for n in (1, 2, 3, 5)],
}


def once(folder, make):
    """Return the mean return of the run that ``make`` leaves in ``folder``."""
    record = folder.with_suffix(".json")
    if not record.exists():
        shutil.rmtree(folder, ignore_errors=True)
        make()
        words = ["--episodes", EPISODES, "--seed", 1000, "--json", *IMPORTS]
        record.write_text(pipeline("eval", folder, *words).splitlines()[-1])
    return json.loads(record.read_text())["mean_return"]


def teach(env_id, seed, out):
    folder = out / f"{env_id}-{seed}"
    words = ["train", env_id, "--seed", seed, "--steps", TEACHERS[env_id], "--out", folder]
    return once(folder, lambda: pipeline(*words))


def compare(case, seed, out):
    """Return the returns of the teacher, the student and a run from nothing, and the steps."""
    teacher, name = out / f"{case.env_id}-{seed}", f"{case.chain}-{case.steps}-{seed}"
    student, alone = out / f"student-{name}", out / f"alone-{name}"
    chain = ["--chain", f"examples/edits/{case.chain}.json", *IMPORTS]
    new = ["train", case.env_id, "--seed", seed, *chain, *case.options]

    def distil():
        budget = ["--refit-steps", case.steps]
        if case.options:
            pipeline(*new, *budget, "--start-from", teacher, "--steps", 1, "--out", student)
        else:
            pipeline("train", "--resume", shutil.copytree(teacher, student), *chain, *budget)

    returns = [teach(case.env_id, seed, out), once(student, distil)]
    returns += [once(alone, lambda: pipeline(*new, "--steps", case.steps, "--out", alone))]
    last = json.loads((student / "metrics.jsonl").read_text().splitlines()[-1])
    return *returns, last["refit_steps"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {list(CASES)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("runs/teachers"))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    options = parser.parse_args()
    for name in set(options.names) - set(CASES):
        parser.error(f"{name} is not one of {list(CASES)}")
    cases = [case for name in options.names or CASES for case in CASES[name]]
    with ThreadPoolExecutor(options.jobs) as pool:
        teachers = {(case.env_id, seed) for case in cases for seed in SEEDS}
        list(pool.map(lambda pair: teach(*pair, options.out), sorted(teachers)))
        runs = [[pool.submit(compare, x, seed, options.out) for seed in SEEDS] for x in cases]
        print(
            "| Chain | Env steps | Teacher | Student | Share | From nothing |\n"
            + "| --- " * 6
            + "|"
        )
        for case, by_seed in zip(cases, runs):
            teacher, student, alone, steps = zip(*(each.result() for each in by_seed))
            shown = [" / ".join(f"{x:,.0f}" for x in each) for each in (teacher, student, alone)]
            share = statistics.fmean(student) / statistics.fmean(teacher)
            cells = [case.chain, f"{max(steps):,}", *shown[:2], f"{share:.1%}", shown[2]]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
