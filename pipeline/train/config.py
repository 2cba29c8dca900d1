"""The options of a training run, for Python and for the command line."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from pipeline import limits
from pipeline.arguments import as_count, as_number, check_bool
from pipeline.keys import as_keys, path
from pipeline.models.options import STORED_SWITCHES, NetworkOptions

_AS_JSON = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="JSON",
    instance_from_str=lambda words: json.loads(words[0]),
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=lambda value: [json.dumps(value)],
)
JsonOptions = Annotated[dict[str, Any], _AS_JSON]
_AS_KEY = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="KEY",
    instance_from_str=lambda words: tuple(words[0].split("/")),
    is_instance=lambda value: isinstance(value, (str, tuple)),
    str_from_instance=lambda value: [str(value)],
)
_Key = Annotated[Any, _AS_KEY]

_COUNTS: tuple[str, ...] = ("envs", "rollout_steps", "minibatch_size", "epochs", "threads")
_COUNTS += ("eval_every", "eval_episodes", "clone_epochs")
_LIMITS = {"envs": limits.ROWS, "threads": limits.THREADS}
_FRACTIONS = ("gamma", "lmbda")
_POSITIVE = ("learning_rate", "clip_epsilon", "max_grad_norm", "target_kl", "clip_value")
_WEIGHTS = ("entropy_coeff", "critic_coeff")
_NEEDS = {"eval_episodes": "eval_every", "refit_max_kl": "refit"}
_KEPT_BY_CHECKPOINTS = (*STORED_SWITCHES, "separate_encoders")
NETWORK_OPTIONS = [x.name for x in fields(NetworkOptions) if x.name not in _KEPT_BY_CHECKPOINTS]


@dataclass(frozen=True)
class TrainConfig:
    """What to train, and how. An option left at ``None`` gets a value that suits the env.

    ``make_actor_critic`` describes the options of the default networks. With ``memory`` they learn
    through time, in minibatches of ``minibatch_size // rollout_steps`` envs, and at least one.

    **Seeds.** ``seed`` also covers the networks' first weights, and each worker seeds its own
    global generators from it. A run repeats exactly on the same machine. The number of workers
    changes the result only if the envs draw from a global generator.

    **The size of an update.** With ``target_kl``, the learning rate adapts after each minibatch, as
    in rsl_rl. It is divided by 1.5 if the KL from the collecting policy is above twice the target,
    and multiplied by 1.5 if that is below half. It stays between 0.00001 and 0.01. The KL is
    estimated from the probability ratios, so this works for any actor.

    **Logging.** The entries in ``log_info`` do not become inputs of the networks. The name of a
    dict, such as ``log`` in Isaac Lab and mjlab, logs every number in it. A name that never shows
    up gets a warning at the end of the run.

    **Compiling.** ``compile`` takes some seconds at the start, and needs a C++ compiler on the CPU.
    For the default networks, the loss and its gradient become one graph. On the CPU a small default
    actor samples in NumPy either way, which is quicker still. If a network assigns a parameter's
    ``data``, the loss runs uncompiled, with a warning. On a GPU, the host waits a few times in an
    update, however many steps and minibatches that has, as counted on a stand-in for a GPU.
    To compile the chain and the simulator too, call ``trainer.env.compile()``.

    **Refitting.** ``refit_steps`` is the budget of one refit, measuring included. By default it is
    50,000, or 1,000 for each env if that is more. In a run that had no teacher, the default is at
    most four times ``steps``, and at least 2,000. Episodes are never cut short, and the student
    always gets a third of the budget, so a small one can be overrun. If an episode alone outlasts
    it, no return is measured and the student is kept. With 0, the fold is kept unmeasured, and only
    the episodes that a resumed run needs for it are played. With ``refit=False`` the networks stay
    as they are, whatever their inputs and actions now mean, so an edit has to leave those with the
    same keys, shapes and kinds.

    **Cloning.** Without ``clone_epochs``, it takes 120 passes over the data, or 10 for images, but
    at least 2,000 minibatches. It stops at 40,000 minibatches, or after one pass if that takes
    more. The data goes through the chain anew in each of 20 rounds, so a ``RandomCrop`` gives each
    step 20 crops. A dataset that is too large for one round is spread over them.

    >>> TrainConfig("CartPole-v1", steps=50_000, learning_rate=1e-3).steps
    50000
    """

    env_id: str
    """An id of Gymnasium or PettingZoo, or vmas/SCENARIO. Beside an env factory, only a label."""
    steps: int | None = None
    """Env steps in the whole run, over the envs or worlds of all ranks. 0 needs a teacher."""
    seed: int = 0
    """Seeds the envs, and the global generators of torch, NumPy and Python."""
    out: Path | None = None
    """A new folder for the checkpoint and the metrics."""
    chain: Path | None = None
    """A JSON chain to use in place of the default one."""
    chain_at: Annotated[dict[int, Path], tyro.conf.arg(metavar="[STEP FILE ...]")] = field(
        default_factory=dict
    )
    """Change to these JSON chains at these steps. Transforms that stay keep their statistics."""
    target_return: float | None = None
    """Stop once the mean return of the last 20 episodes reaches this."""
    env_kwargs: JsonOptions = field(default_factory=dict, repr=False)  # It may hold a token.
    """Arguments for gymnasium.make, or for the env factory."""
    envs: int | None = None
    """Envs, or worlds of agents, in the batch of each rank."""
    workers: int = 0
    """Processes that step the envs. With 0 they step in this process."""
    device: str = "cpu"
    """Where the networks run. They follow an env that is not on the CPU."""
    threads: int | None = None
    """Torch's CPU threads."""
    rollout_steps: int | None = None
    """Steps of each env between updates."""
    minibatch_size: int | None = None
    """Samples in each gradient step, on each rank. Each agent's step is one."""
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
    """Widths of the layers, in the actor and in the critic."""
    initial_std: float = 0.5
    """The first standard deviation of continuous actions, where 1 is half their range."""
    checkpoint_seconds: float = 30.0
    """Save after the first update that ends this long after the last save."""
    memory: Literal["gru", "lstm"] | None = None
    """Give the actor and the critic a recurrent layer each, trained through time."""
    memory_size: int = 64
    """The width of the recurrent layers."""
    actor_keys: tuple[_Key, ...] | None = None
    """The observations that the actor reads; by default all but critic and privileged_state."""
    critic_keys: tuple[_Key, ...] | None = None
    """The observations that the critic reads; by default all. Type a nested key as a/b."""
    squash: bool = False
    """Pass continuous actions through tanh, so that they stay within their bounds."""
    activation: str = "tanh"
    """One of tanh, relu, elu, silu and gelu."""
    target_kl: float | None = None
    """Adapt the learning rate to keep the KL of each update near this. It replaces annealing."""
    clip_value: float | None = None
    """How far an update may move a value and still lower the critic's loss."""
    eval_every: int | None = None
    """Evaluate on separate envs after this many env steps, and keep the best checkpoint."""
    eval_episodes: int = 10
    """Episodes in each evaluation."""
    log_info: tuple[str, ...] = ()
    """Log the means of these entries of the env's info. Type a nested entry as a/b."""
    compile: bool = False
    """Compile the policy and the update, and on a GPU capture them in CUDA graphs."""
    refit: bool = True
    """Carry the policy over each edit of the chain: fold it, and distil what that loses."""
    refit_max_kl: float | None = None
    """Refuse an edit, before any distilling, if its fold has a larger KL from the old policy."""
    ray: bool = False
    """Step the envs on Ray: in as many actors as workers, or else as the cluster has cores."""
    refit_steps: int | None = None
    """The budget of env steps for each distilling, which is 50,000 for most runs."""
    clone_epochs: int | None = None
    """Passes over a dataset that the run starts from; by default 120, or fewer for a large one."""

    def __post_init__(self) -> None:
        options = vars(self)
        if not isinstance(self.env_id, str):
            raise TypeError(f"env_id must be an id such as 'CartPole-v1', not {self.env_id!r}.")
        for name in _COUNTS:
            if options[name] is not None:
                options[name] = as_count(name, options[name], limit=_LIMITS.get(name))
        for name in (*_FRACTIONS, *_POSITIVE, *_WEIGHTS):
            if options[name] is None:
                continue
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
        checked = network_options(self)
        options.update({name: getattr(checked, name) for name in NETWORK_OPTIONS})
        options["log_info"] = tuple("/".join(path(key)) for key in as_keys(self.log_info))
        for name in "compile", "refit", "ray":
            check_bool(name, options[name])
        if self.refit_max_kl not in (None, math.inf):
            options["refit_max_kl"] = as_number("refit_max_kl", self.refit_max_kl)
        for name in "steps", "refit_steps":
            if options[name] is not None:
                options[name] = as_count(name, options[name], least=0)
        for name, needed in _NEEDS.items():
            if options[name] != getattr(TrainConfig, name) and not options[needed]:
                raise ValueError(f"{name} would do nothing without {needed}. Leave it out.")
        if not isinstance(self.env_kwargs, dict):
            kind = type(self.env_kwargs).__name__
            raise TypeError(f"env_kwargs must map names to values, but is a {kind}.")
        for name in "out", "chain":
            if options[name] is not None:
                options[name] = Path(options[name])
        options["chain_at"] = {step: Path(file) for step, file in self.chain_at.items()}
        options["device"] = str(self.device)


def network_options(config: TrainConfig) -> NetworkOptions:
    return NetworkOptions(**{name: getattr(config, name) for name in NETWORK_OPTIONS})
