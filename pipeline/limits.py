"""The largest sizes that are accepted, far above real use. docs/limits.md lists them."""

from __future__ import annotations

__all__: list[str] = []

FRAMES = 10_000  # In one transform's history.
ELEMENTS = 2**28  # In one entry of one env.
STACKED_LENGTH = 2**22  # Of the dimension along which CatFrames joins.
IMAGE_SIDE = 2**14
SEPARATE_ENVS = 2**16  # Each an object of its own, as in a SerialEnv.
ROWS = 2**24  # In a vector env, a sample or a minibatch.
WORKERS = 4096
THREADS = 1024
LAYER_WIDTH, LAYERS = 2**14, 64
ROLLOUT_SAMPLES = 2**28  # The trainer's envs times its rollout_steps.
FITTED_INPUTS = 2**13  # Of one layer, when a refit needs least squares.
BUFFER_STEPS = 2**34


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{what} is {value:,}, above the limit of {limit:,}.")
