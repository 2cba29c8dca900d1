"""Timing contenders in alternating turns, so that a drift in the machine's speed hits all alike."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

OURS = "pipeline"


@dataclass
class Race:
    """One workload.

    Attributes:
        contenders: A function for each name, which does ``units`` units of the work.
        targets: How many times as fast as each peer this library means to be.
    """

    title: str
    contenders: dict[str, Callable[[], object]]
    targets: dict[str, float] = field(default_factory=dict)
    units: int = 1
    turns: int = 21
    seconds_per_turn: float = 0.05


def medians(race: Race) -> dict[str, float]:
    """Return each contender's median seconds for one unit."""
    calls = {}
    for name, work in race.contenders.items():
        work()  # Compiles and caches whatever it needs.
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < race.seconds_per_turn:
            work()
            count += 1
        calls[name] = count
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(race.turns):
        for name, work in race.contenders.items():
            start = time.perf_counter()
            for _ in range(calls[name]):
                work()
            times[name].append((time.perf_counter() - start) / calls[name] / race.units)
    return {name: statistics.median(samples) for name, samples in times.items()}


def run(build: Callable[[contextlib.ExitStack], Race]) -> None:
    """Build a race, print its result, and close whatever it put on the stack."""
    with contextlib.ExitStack() as stack:
        race = build(stack)
        seconds = medians(race)
    print(f"\n{race.title}")
    for name, value in seconds.items():
        line = f"  {name:<22}{value * 1e6:12,.1f} µs"
        if name != OURS:
            ratio, target = value / seconds[OURS], race.targets.get(name)
            line += f"   {OURS} is {ratio:6.2f}x as fast"
            if target is not None:
                line += f"   target {target:.3g}x: {'met' if ratio >= target else 'MISSED'}"
        print(line, flush=True)
