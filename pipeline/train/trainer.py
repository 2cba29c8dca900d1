"""The training loop, and the state that lets it stop and go on."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from pipeline import limits
from pipeline.engine.modes import restoring_modes
from pipeline.envs import TransformedEnv
from pipeline.envs.base import core_of
from pipeline.keys import path
from pipeline.models.networks import Actor, Critic, build_networks
from pipeline.train.chain_files import change_chain, read_chain
from pipeline.train.config import TrainConfig
from pipeline.train.defaults import ResolvedConfig, default_chain, with_defaults
from pipeline.train.ppo import PPO
from pipeline.train.progress import Progress
from pipeline.train.returns import EpisodeReturns
from pipeline.train.runs import metrics
from pipeline.train.runs.checkpoints import Checkpoint, Folder, chain_digest
from pipeline.train.runs.folder import RunFolder
from pipeline.train.runs.space_config import space_to_config
from pipeline.train.signals import deferred_signals
from pipeline.train.simulators import make_batch, make_env, spaces_of, without_module
from pipeline.transforms import Compose, Transform, to_config

RECENT_EPISODES = 20


class Trainer:
    """PPO on a batch of Gymnasium envs behind one chain. It seeds torch's global generator.

    Args:
        transform: The chain, in place of the default one or of ``config.chain``.

    Attributes:
        config: The options, with the defaults filled in.
        env: The batch of envs. ``env.transform`` may be edited between updates.
        actor, critic: As from ``make_actor_critic``.
        step: The env steps so far.
        metrics: Those of the last update, as in ``metrics.jsonl``.

    >>> with Trainer(TrainConfig("CartPole-v1", steps=256, envs=2)) as trainer:
    ...     trainer.train()["step"]
    256
    """

    config: ResolvedConfig
    env: TransformedEnv
    actor: Actor
    critic: Critic
    step: int
    metrics: dict[str, Any]
    _ppo: PPO
    _returns: EpisodeReturns
    _prepared: object  # What the env had prepared when the chain was last noted.

    def __init__(self, config: TrainConfig, *, transform: Transform | None = None) -> None:
        if not isinstance(config, TrainConfig):
            raise TypeError(f"Trainer takes a TrainConfig, but got {config!r}.")
        if transform is not None and config.chain is not None:
            raise ValueError("Give the chain as transform or as config.chain, not both.")
        self._folder = None if config.out is None else RunFolder(config.out, None)
        self._edits = {
            step: to_config(read_chain(f)) for step, f in sorted(config.chain_at.items())
        }
        self._build(config, read_chain(config.chain) if config.chain else transform, None)

    @classmethod
    def resume(
        cls,
        run: Folder,
        *,
        steps: int | None = None,
        env_id: str | None = None,
        workers: int | None = None,
        device: str | None = None,
    ) -> Trainer:
        """Return the trainer as it was at the last checkpoint in ``run``, with new episodes.

        Args:
            steps: A new length for the whole run, which the learning rate's schedule follows.
            env_id: The run's id as ``"module:Name-v0"``, if a module has to register it.
        """
        saved = Checkpoint.load(run)
        config, step = saved.config(), saved.run["step"]
        if env_id is not None and without_module(env_id) != config.env_id:
            raise ValueError(f"The run in {run} is on {config.env_id}, not on {env_id}.")
        if steps is not None and steps < step:
            raise ValueError(f"steps counts the whole run, which has {step} already, not {steps}.")
        given = {"out": run, "steps": steps, "env_id": env_id, "workers": workers, "device": device}
        changes: dict[str, Any] = {name: v for name, v in given.items() if v is not None}
        self = cls.__new__(cls)
        self._folder, self._edits = RunFolder(Path(run), saved.digest), dict(saved.run["edits"])
        self._build(dataclasses.replace(config, **changes), saved.chain(), saved)
        return self

    def train(
        self, callback: Callable[[Trainer], object] | None = None, *, progress: bool = False
    ) -> dict[str, Any]:
        """Train until ``config.steps`` or ``config.target_return``, and return the last metrics.

        Ctrl-C finishes the current update, saves, and then raises ``KeyboardInterrupt``.

        Args:
            callback: Gets this trainer after each update, and may edit ``env.transform``.
            progress: Show a bar on a terminal, and plain lines elsewhere.
        """
        config = self.config
        with (
            deferred_signals() as interrupted,
            contextlib.nullcontext() if self._folder is None else self._folder.locked(),
            _torch_threads(config.threads),
            Progress(self.step, config.steps, progress) as display,
        ):
            self.save()
            log = config.out and metrics.MetricsLog(config.out, self.step)
            self._edit(None, display)
            while self.step < config.steps and not (self.reached_target or interrupted):
                self.update()
                if log:
                    log.write(self.metrics)
                display.show(self.metrics)
                self._edit(callback, display)
                if time.monotonic() - self._saved_at >= config.checkpoint_seconds:
                    self.save()
            self.save()
        return self.metrics

    @restoring_modes
    def update(self) -> dict[str, Any]:
        """Collect one rollout, learn from it, and return the metrics. It writes no files."""
        config = self.config
        left, started = config.steps - self.step, time.perf_counter()
        if left <= 0:
            raise RuntimeError(f"The run has had its {config.steps} steps. Resume it with more.")
        self.actor.check_fit(self.env.specs)
        if core_of(self.env).prepared is not self._prepared:
            with contextlib.suppress(TypeError):  # Saving reports a chain that cannot be saved.
                self._note_chain()
            self._prepared = core_of(self.env).prepared

        rollout = self._collect(min(config.rollout_steps, math.ceil(left / config.envs)))
        returns = [value for _, value in self._returns.add(rollout)]
        learning_rate = config.learning_rate * (left / config.steps if config.anneal else 1)
        losses = self._ppo.update(rollout, learning_rate)

        self.step += rollout.numel()
        self._recent.extend(returns)
        seconds = time.perf_counter() - started
        self.metrics = {
            "step": self.step,
            "seconds": self.metrics.get("seconds", 0.0) + seconds,
            "steps_per_second": rollout.numel() / seconds,
            "episodes": self.metrics.get("episodes", 0) + len(returns),
            "mean_return": statistics.fmean(self._recent) if self._recent else None,
            "learning_rate": learning_rate,
            **losses,
            "returns": returns,
        }
        return self.metrics

    @property
    def reached_target(self) -> bool:
        """Whether the mean return of the last 20 episodes is at least ``config.target_return``."""
        target, recent = self.config.target_return, self._recent
        full = len(recent) == RECENT_EPISODES
        return target is not None and full and statistics.fmean(recent) >= target

    def save(self) -> None:
        """Write the checkpoint now, if the run has a folder."""
        if self._folder is not None:
            self._folder.save(self._checkpoint())
        self._saved_at = time.monotonic()

    def close(self) -> None:
        self.env.close()

    def __enter__(self) -> Trainer:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _build(self, given: TrainConfig, chain: Transform | None, saved: Checkpoint | None) -> None:
        _check_device(given.device)
        with make_env(given.env_id, given.env_kwargs) as bare:
            config = with_defaults(given, bare.specs)
            chain = default_chain(config, bare.specs) if chain is None else chain
            names = ("observation_space", "action_space")
            self._spaces = dict(zip(names, map(space_to_config, spaces_of(bare))))
        samples = config.envs * min(config.rollout_steps, math.ceil(config.steps / config.envs))
        limits.check_limit("envs times rollout_steps", samples, limits.ROLLOUT_SAMPLES)
        if config.workers > config.envs:
            raise ValueError(f"{config.workers} workers are too many for {config.envs} envs.")
        self.config, self.step, self.metrics = config, 0, {}
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._left_at: object = None
        self._prepared = None
        self._chains: list[list[Any]] = [] if saved is None else saved.run["chains"]
        batch = make_batch(config.env_id, config.env_kwargs, config.envs, config.workers)
        try:
            self.env = TransformedEnv(batch, chain, keep_raw=True)
            torch.manual_seed(config.seed)
            with _torch_threads(config.threads):
                self.actor, self.critic = build_networks(
                    self.env.specs,
                    None if saved is None else saved.in_keys(),
                    config.hidden_sizes,
                    config.initial_std,
                )
            self._ppo = PPO(self.actor, self.critic, config)
            if saved is not None:
                self._restore(saved)
            self._rehearse_edits()
        except BaseException:
            batch.close()
            raise

    def _collect(self, length: int) -> TensorDict:
        if not self.env.keep_raw:
            self.env.keep_raw = True
        # After a reset or an evaluation from outside, the sums so far belong to lost episodes.
        simulation = core_of(self.env).simulation
        restart = simulation.moment is not self._left_at
        if restart:
            # Drawn and not counted, so that no two seeds, and no two sessions, share an env.
            self.env.set_seed(int(torch.randint(2**30, ())))
            self._returns = EpisodeReturns(self.env.batch_size[0])
        rollout = self.env.rollout(
            length, self._ppo.explore, break_when_any_done=False, auto_reset=restart
        )
        self._left_at = simulation.moment
        return rollout

    def _edit(self, callback: Callable[[Trainer], object] | None, display: Progress) -> None:
        """Make the edits that are due. If one fails, save the run as it was before them."""
        due = [step for step in self._edits if step <= self.step]
        if not (due or callback):
            return
        folder = self._folder
        before = None if folder is None else self._checkpoint()
        try:
            for step in due:
                change = change_chain(self.env.transform, self._edits.pop(step))
                display.say(f"Edited the running chain at step {self.step:,}: {change}.")
            if callback is not None:
                callback(self)
            self.actor.check_fit(self.env.specs)
            self._note_chain()
        except BaseException:
            if before is not None and folder is not None:
                folder.save(before)
            raise

    def _note_chain(self) -> None:
        """Add the chain to the run's record if it has changed. Raise if it cannot be saved."""
        if self._folder is not None:
            digest = chain_digest(to_config(self.env.transform))
            earlier = [entry for entry in self._chains if entry[0] < self.step]
            is_new = not earlier or earlier[-1][1] != digest
            self._chains = [*earlier, [self.step, digest]] if is_new else earlier

    def _rehearse_edits(self) -> None:
        """Try the planned edits on a copy, so that a bad one fails now and not hours later."""
        chain: Compose = self.env.transform.clone() if self._edits else Compose()
        for step, config in self._edits.items():
            try:
                if step >= self.config.steps:
                    raise ValueError(f"The run ends before that, after {self.config.steps} steps.")
                change_chain(chain, config)
                self.actor.check_fit(chain.transform_specs(self.env.base_env.specs))
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"The chain for step {step} cannot be used. {error}") from error

    def _checkpoint(self) -> Checkpoint:
        self.actor.check_fit(self.env.specs)
        self._note_chain()
        local = ("out", "chain", "chain_at")  # Paths mean nothing once the folder has moved.
        run = {
            "config": {n: value for n, value in vars(self.config).items() if n not in local},
            "step": self.step,
            "metrics": json.loads(json.dumps(self.metrics), parse_constant=lambda name: None),
            "recent_returns": list(self._recent),
            "chain": to_config(self.env.transform),
            "chains": self._chains,
            "edits": list(self._edits.items()),
            "in_keys": [path(key) for key in self.actor.in_keys],
            **self._spaces,
        }
        tensors = self._ppo.state_dict() | {"random.cpu": torch.get_rng_state()}
        tensors |= {f"chain.{n}": t.clone() for n, t in self.env.transform.state_dict().items()}
        if self._ppo.device.type == "cuda":
            tensors["random.cuda"] = torch.cuda.get_rng_state(self._ppo.device)
        try:
            json.dumps(self.config.env_kwargs)
        except TypeError as error:
            raise TypeError(
                f"A run with a folder needs env_kwargs that JSON can hold. {error}."
            ) from None
        return Checkpoint(run, tensors)

    def _restore(self, saved: Checkpoint) -> None:
        for name, space in self._spaces.items():
            if space != saved.run[name]:
                raise ValueError(f"The {name} of {self.config.env_id} has changed since the run.")
        self._ppo.load_state_dict(saved.tensors)
        self.step, self.metrics = saved.run["step"], saved.run["metrics"]
        self._recent.extend(saved.run["recent_returns"])
        torch.set_rng_state(saved.tensors["random.cpu"])
        if self._ppo.device.type == "cuda" and "random.cuda" in saved.tensors:
            torch.cuda.set_rng_state(saved.tensors["random.cuda"], self._ppo.device)


def _check_device(name: str) -> None:
    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"The device {name!r} cannot be used: {reason:.200}") from None


@contextlib.contextmanager
def _torch_threads(count: int | None) -> Iterator[None]:
    earlier = torch.get_num_threads()
    torch.set_num_threads(count or earlier)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)
