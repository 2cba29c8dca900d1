"""The options of a training run, for Python and for the command line."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from pipeline import limits
from pipeline.arguments import as_count, as_number
from pipeline.models.networks import as_hidden_sizes

_AS_JSON = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="JSON",
    instance_from_str=lambda words: json.loads(words[0]),
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=lambda value: [json.dumps(value)],
)
EnvKwargs = Annotated[dict[str, Any], _AS_JSON]

_COUNTS = ("steps", "envs", "rollout_steps", "minibatch_size", "epochs", "threads")
_LIMITS = {"envs": limits.ROWS, "threads": limits.THREADS}
_FRACTIONS = ("gamma", "lmbda")
_POSITIVE = ("learning_rate", "clip_epsilon", "max_grad_norm", "initial_std")
_WEIGHTS = ("entropy_coeff", "critic_coeff")


@dataclass(frozen=True)
class TrainConfig:
    """What to train, and how. An option left at ``None`` gets a value that suits the env.

    >>> TrainConfig("CartPole-v1", steps=50_000, learning_rate=1e-3).steps
    50000
    """

    env_id: str
    """A Gymnasium id, such as CartPole-v1."""
    steps: int | None = None
    """Env steps in the whole run, summed over the envs."""
    seed: int = 0
    """Seeds the networks, the sampling and the envs."""
    out: Path | None = None
    """A new folder for the checkpoint and the metrics."""
    chain: Path | None = None
    """A JSON chain to use in place of the default one."""
    chain_at: Annotated[dict[int, Path], tyro.conf.arg(metavar="[STEP FILE ...]")] = field(
        default_factory=dict
    )
    """Change to these JSON chains at these steps. Unchanged transforms keep their statistics."""
    target_return: float | None = None
    """Stop once the mean return of the last 20 episodes reaches this."""
    env_kwargs: EnvKwargs = field(default_factory=dict)
    """Arguments for gymnasium.make."""
    envs: int | None = None
    """Envs in the batch."""
    workers: int = 0
    """Processes that step the envs. With 0 they step in this process."""
    device: str = "cpu"
    """Where the networks run."""
    threads: int | None = None
    """Torch's CPU threads."""
    rollout_steps: int | None = None
    """Steps of each env between updates."""
    minibatch_size: int | None = None
    """Samples in each gradient step."""
    epochs: int | None = None
    """Passes over each rollout."""
    learning_rate: float | None = None
    """Adam's step size at the start."""
    anneal: bool = True
    """Lower the learning rate linearly, to zero at the last step."""
    gamma: float | None = None
    """The discount."""
    lmbda: float | None = None
    """GAE's lambda."""
    clip_epsilon: float | None = None
    """How far PPO lets a probability ratio move from 1."""
    entropy_coeff: float | None = None
    """The weight of the entropy bonus."""
    critic_coeff: float = 0.5
    """The weight of the critic's mean squared error."""
    max_grad_norm: float = 0.5
    """The largest norm of a gradient."""
    hidden_sizes: tuple[int, ...] | None = None
    """Widths of the tanh layers, in the actor and in the critic."""
    initial_std: float = 0.5
    """The standard deviation of continuous actions at the start."""
    checkpoint_seconds: float = 30.0
    """Save after the first update that ends this long after the last save."""

    def __post_init__(self) -> None:
        options = vars(self)
        if not isinstance(self.env_id, str):
            raise TypeError(f"env_id must be an id such as 'CartPole-v1', not {self.env_id!r}.")
        for name in (name for name in _COUNTS if options[name] is not None):
            options[name] = as_count(name, options[name], limit=_LIMITS.get(name))
        for name in (n for n in (*_FRACTIONS, *_POSITIVE, *_WEIGHTS) if options[n] is not None):
            high = 1 if name in _FRACTIONS else math.inf
            options[name] = as_number(name, options[name], high=high)
            if name in _POSITIVE and not options[name]:
                raise ValueError(f"{name} must be above 0.")
        whole = [("seed", self.seed), ("workers", self.workers)]
        for name, value in [*whole, *(("A step of chain_at", step) for step in self.chain_at)]:
            if type(value) is not int or not 0 <= value < 2**63:
                raise ValueError(f"{name} must be an int from 0 to 2**63, but got {value!r}.")
        as_number("checkpoint_seconds", self.checkpoint_seconds)
        if self.target_return is not None:
            as_number("target_return", self.target_return, low=-math.inf)
        if self.hidden_sizes is not None:
            options["hidden_sizes"] = as_hidden_sizes(self.hidden_sizes)
        if not isinstance(self.env_kwargs, dict):
            raise TypeError(f"env_kwargs must map names to values, but got {self.env_kwargs!r}.")
        for name in (name for name in ("out", "chain") if options[name] is not None):
            options[name] = Path(options[name])
        options["chain_at"] = {step: Path(file) for step, file in self.chain_at.items()}
        options["device"] = str(self.device)
