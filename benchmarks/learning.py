"""The learning results: `python -m benchmarks.learning [NAME ...]`.

Each run is the `train` command at its default settings, in a process of its own, so its wall time
includes the start-up. A run that has finished is not repeated, and one that was stopped goes on.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CARTPOLE, SOLVED, SECONDS = "CartPole-v1", 475, 15
# The mean and the deviation of CleanRL's published PPO after 1 million steps.
MUJOCO = {"Walker2d-v4": (2288, 572), "Hopper-v4": (2383, 272), "HalfCheetah-v4": (1443, 46)}
SUITES = {"cartpole": ([CARTPOLE], range(5)), "mujoco": (list(MUJOCO), range(3))}


def pipeline(*words):
    command = [sys.executable, "-m", "pipeline", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * 3600)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def train(env_id, seed, folder, steps):
    """Return the wall time, which is unknown for a run that took more than one sitting."""
    record = folder / "seconds.json"
    if not record.exists():
        start = time.perf_counter()
        if resumed := (folder / "checkpoint.safetensors").exists():
            pipeline("train", "--resume", folder)
        else:
            length = ["--steps", steps] if steps else []
            pipeline("train", env_id, "--seed", seed, "--out", folder, *length)
        record.write_text(json.dumps(float("nan") if resumed else time.perf_counter() - start))
        print(f"Finished {folder}", file=sys.stderr, flush=True)
    return json.loads(record.read_text())


def score(env_id, folder):
    """CartPole's evaluation return, or the mean of the last 100 training episodes."""
    if env_id == CARTPOLE:
        report = pipeline("eval", folder, "--episodes", 20, "--seed", 1000, "--json")
        return json.loads(report)["mean_return"]
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return statistics.fmean([value for row in rows for value in row["returns"]][-100:])


def table_row(env_id, scores, seconds):
    mean = statistics.fmean(scores)
    if env_id == CARTPOLE:
        goal = f"{SOLVED} on every seed, each in under {SECONDS} s"
        met = min(scores) >= SOLVED and all(each < SECONDS for each in seconds)
    else:
        reference, deviation = MUJOCO[env_id]
        goal, met = f"{reference:,} - {deviation}", mean >= reference - deviation
    returns = " / ".join(f"{each:,.0f}" for each in scores)
    times = " / ".join(f"{each:.1f}" for each in seconds)
    return (
        f"| {env_id} | {returns} | {mean:,.0f} | {times} | {goal}: {'met' if met else 'MISSED'} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {list(SUITES)}; by default both")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--steps", type=int, help="shorten the runs, to try the script")
    options = parser.parse_args()
    for name in set(options.names) - set(SUITES):
        parser.error(f"{name} is not one of {list(SUITES)}")
    out = options.out / f"{options.steps}-steps" if options.steps else options.out
    for name in options.names or SUITES:
        env_ids, seeds = SUITES[name]
        runs = [(env_id, seed, out / f"{env_id}-{seed}") for env_id in env_ids for seed in seeds]
        with ThreadPoolExecutor(options.jobs) as pool:
            seconds = list(pool.map(lambda run: train(*run, options.steps), runs))
            scores = list(pool.map(lambda run: score(run[0], run[2]), runs))
        print("\n| Env | Return by seed | Mean | Seconds by seed | Goal |\n" + "| --- " * 5 + "|")
        for index, env_id in enumerate(env_ids):
            own = slice(index * len(seeds), (index + 1) * len(seeds))
            print(table_row(env_id, scores[own], seconds[own]))
        print("\n" + pipeline("plot", *(run[2] for run in runs), "--out", out / f"{name}.png"))


if __name__ == "__main__":
    main()
