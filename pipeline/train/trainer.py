"""The training loop, and the state that lets it stop and go on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import signal
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase

from pipeline.engine.modes import restoring_modes
from pipeline.envs import TransformedEnv
from pipeline.envs.base import core_of
from pipeline.envs.transformed import layers_of
from pipeline.models.fit import check_same_actions
from pipeline.seeds import seed_globals
from pipeline.train import setup
from pipeline.train.chain_files import read_chain
from pipeline.train.collector import Collector
from pipeline.train.config import TrainConfig
from pipeline.train.defaults import ResolvedConfig, default_chain
from pipeline.train.edits import Edits
from pipeline.train.evaluation import EndlessEpisodeError
from pipeline.train.evaluator import Evaluator
from pipeline.train.learner import Learner, share_chains
from pipeline.train.live_runs import LiveRun
from pipeline.train.networks import MakeNetworks
from pipeline.train.ppo import PPO
from pipeline.train.progress import Progress
from pipeline.train.ranks import Ranks, ranks_for
from pipeline.train.refits.of_run import Refitter
from pipeline.train.refits.refitting import Refit, RefitError
from pipeline.train.runs.checkpoints import Checkpoint, Folder
from pipeline.train.runs.folder import RunFolder
from pipeline.train.runs.metrics import MetricsLog, as_json
from pipeline.train.runs.saved_chains import chain_to_config
from pipeline.train.saved_parts import restore_learner, saved_env, saved_learner, saved_options
from pipeline.train.signals import deferred_signals
from pipeline.train.simulators import EnvMaker, MakeBatch, without_module
from pipeline.train.spare_envs import SpareEnvs
from pipeline.transforms import Transform

RECENT_EPISODES = 20
_FIXED_PARTS = {"actor": "networks", "critic": "networks", "env": "env"}


class Trainer:
    """PPO on a batch of envs behind one chain. It seeds the global random generators.

    Args:
        transform: The chain, in place of the default one or of ``config.chain``.
        env: A function that takes ``n``, and ``config.env_kwargs``, and returns a batch of ``n``
            envs: one of this library, a vector env or a tensor simulator.
        networks: A function that takes the specs of one env after the chain, and returns an actor
            and a critic as ``ClipPPOLoss`` takes them.
        distributed: Inside a ``torch.distributed`` process group, train one policy together with
            the other ranks. Each has to make the same calls, with the same options. By default it
            raises if some rank builds no trainer within 20 seconds, and ``True`` waits for it.

    Attributes:
        config: The options, with the defaults filled in.
        env: The batch of envs. ``env.transform`` may be edited between updates.
        actor, critic: The networks. Their weights may be changed in place.
        step: The env steps so far.
        metrics: Those of the last update, as in ``metrics.jsonl``.

    >>> with Trainer(TrainConfig("CartPole-v1", steps=256, envs=2)) as trainer:
    ...     trainer.train()["step"]
    256
    """

    config: ResolvedConfig
    env: TransformedEnv
    actor: TensorDictModuleBase
    critic: TensorDictModuleBase
    step: int
    metrics: dict[str, Any]
    _ranks: Ranks
    _learner: Learner
    _collector: Collector
    _live: LiveRun
    _evaluator: Evaluator | None

    def __init__(
        self,
        config: TrainConfig,
        *,
        transform: Transform | None = None,
        env: MakeBatch | None = None,
        networks: MakeNetworks | None = None,
        distributed: bool | None = None,
    ) -> None:
        if not isinstance(config, TrainConfig):
            raise TypeError(f"Trainer takes a TrainConfig, but got {config!r}.")
        if transform is not None and config.chain is not None:
            raise ValueError("Give the chain as transform or as config.chain, not both.")
        if networks is not None:
            setup.refuse_network_options(config)
        self._ranks = ranks_for(vars(config), distributed)
        self._open_folder(config.out, None)
        files = sorted(config.chain_at.items())
        self._edits = Edits({step: chain_to_config(read_chain(file)) for step, file in files})
        chain = read_chain(config.chain) if config.chain else transform
        self._build(config, chain, env, networks, None)

    @classmethod
    def resume(
        cls,
        run: Folder,
        *,
        steps: int | None = None,
        env_id: str | None = None,
        workers: int | None = None,
        device: str | None = None,
        env: MakeBatch | None = None,
        networks: MakeNetworks | None = None,
        transform: Transform | None = None,
        refit: bool | None = None,
        refit_max_kl: float | None = None,
        ray: bool | None = None,
        distributed: bool | None = None,
    ) -> Trainer:
        """Return the trainer as it was at the last checkpoint in ``run``, with new episodes.

        Args:
            steps: A new length for the whole run, which the learning rate's schedule follows.
            env_id: The run's id as ``"module:Name-v0"``, if a module has to register it.
            env, networks: The functions that the run began with, if any.
            transform: The chain again, if it holds a function or a module. Only such members are
                taken from it, as copies.
            refit, refit_max_kl, ray: New values for these options.
            distributed: As for a new trainer. The number of ranks may differ from the run's.
        """
        ranks = ranks_for({"out": run, "steps": steps, "refit": refit}, distributed)
        saved = ranks.from_first(lambda: Checkpoint.load(run))
        config, step = saved.config(), saved.run["step"]
        saved.check_env_factory(env)
        if env_id is not None and without_module(env_id) != config.env_id:
            raise ValueError(f"The run in {run} is on {config.env_id}, not on {env_id}.")
        if steps is not None and steps < step:
            raise ValueError(f"steps counts the whole run, which has {step} already, not {steps}.")
        given: dict[str, Any] = {
            "out": run,
            "steps": steps,
            "env_id": env_id,
            "workers": workers,
            "device": device,
        }
        if refit is False and refit_max_kl is None:
            refit_max_kl = TrainConfig.refit_max_kl
        given |= {"refit": refit, "refit_max_kl": refit_max_kl, "ray": ray}
        changes: dict[str, Any] = {name: v for name, v in given.items() if v is not None}
        self = cls.__new__(cls)
        self._ranks = ranks
        self._open_folder(Path(run), saved.digest)
        self._edits = Edits(dict(saved.run["edits"]), saved.run["chains"])
        config = dataclasses.replace(config, **changes)
        self._build(config, saved.chain(transform), env, networks, saved)
        return self

    def train(
        self, callback: Callable[[Trainer], object] | None = None, *, progress: bool = False
    ) -> dict[str, Any]:
        """Train until ``config.steps`` or ``config.target_return``, and return the last metrics.

        Ctrl-C finishes the current update, saves, and then raises ``KeyboardInterrupt``.

        Args:
            callback: Gets this trainer after each update. It may edit ``env.transform``, and add
                numbers to ``metrics``, which are then logged.
            progress: Show a bar on a terminal, and plain lines elsewhere.
        """
        config, ranks = self.config, self._ranks
        with (
            deferred_signals() as interrupted,
            contextlib.nullcontext() if self._folder is None else self._folder.locked(),
            _torch_threads(config.threads),
            Progress(self.step, config.steps, progress and not ranks.rank) as self._display,
        ):
            self._learner.follow_edits()
            self.save()
            log = self._folder and MetricsLog(self._folder.path, self.step)
            self._edit(None)
            while not self._is_finished:
                if ranks.any(bool(interrupted)):
                    interrupted.append(signal.SIGINT)  # For a rank that got no signal itself.
                    break
                before = self.step
                self.update()
                try:
                    self._evaluate_if_due(before)
                except Exception:
                    self.save()
                    raise
                finally:
                    if log:
                        log.write(self.metrics)
                self._display.show(self.metrics)
                self._edit(callback)
                if self._is_finished and self._evaluator and self._evaluator.best_is_outdated:
                    self._evaluate(self._evaluator)
                self.metrics.update(self._refit_metrics())
                if log:
                    log.amend(self.metrics)
                if time.monotonic() - self._saved_at >= config.checkpoint_seconds:
                    self.save()
            self._learner.ppo.copy_first_ranks_networks()
            self.save()
            ranks.wait()
        if self.step > self._first_step and not ranks.rank:
            self._collector.warn_of_unseen_info()
        return self.metrics

    @restoring_modes
    def update(self) -> dict[str, Any]:
        """Make the edits that are due, learn from one rollout, and return the metrics.

        It writes no files.
        """
        config = self.config
        left, started = config.steps - self.step, time.perf_counter()
        if left <= 0:
            raise RuntimeError(f"The run has had its {config.steps} steps. Resume it with more.")
        self._learner.follow_edits()
        self._make_planned_edits()

        self._has_unsaved_updates = False  # One that fails half-way is not for close() to save.
        envs = config.envs * self._ranks.size
        length = min(config.rollout_steps, math.ceil(left / envs))
        learning_rate = config.learning_rate * (left / config.steps if config.anneal else 1)
        rollout = self._collector.collect(length, self._learner.ppo.explorer(self.env))
        losses = self._learner.learn(rollout, learning_rate)
        returns, of_rollout = self._collector.outcome()

        self.step += envs * length
        self._recent.extend(returns)
        seconds = max(self._ranks.gather(time.perf_counter() - started))
        self.metrics = {
            "step": self.step,
            "seconds": self.metrics.get("seconds", 0.0) + seconds,
            "steps_per_second": envs * length / seconds,
            "episodes": self.metrics.get("episodes", 0) + len(returns),
            "mean_return": statistics.fmean(self._recent) if self._recent else None,
            **losses,
            **of_rollout,
            **self._refit_metrics(),
            "returns": returns,
        }
        self._has_unsaved_updates = True
        self._live.is_training = not self._is_finished
        return self.metrics

    @property
    def reached_target(self) -> bool:
        """Whether the mean return of the last 20 episodes is at least ``config.target_return``."""
        target, recent = self.config.target_return, self._recent
        full = len(recent) == RECENT_EPISODES
        return target is not None and full and statistics.fmean(recent) >= target

    @property
    def _is_finished(self) -> bool:
        return self.step >= self.config.steps or self.reached_target

    def save(self) -> None:
        """Write the checkpoint now, if the run has a folder. Only rank 0 writes."""
        if self._learner.is_edited():
            self._learner.follow_edits()
        if self._folder is not None:
            self._folder.save(self._checkpoint())
        self._saved_at, self._has_unsaved_updates = time.monotonic(), False

    def close(self) -> None:
        """Save the run if it has had updates since the last save, and close the envs."""
        with contextlib.closing(self._live), contextlib.closing(self.env):
            if self._has_unsaved_updates:
                with self._saving_if_refused():
                    self.save()

    def __enter__(self) -> Trainer:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error not in (None, RefitError):  # It may have left the run in any state.
            self._has_unsaved_updates = False
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_PARTS and vars(self).get(name, value) is not value:
            raise AttributeError(
                f"trainer.{name} cannot be replaced, because the optimiser and the checkpoint "
                f"belong to it. Start a run with Trainer(config, {_FIXED_PARTS[name]}=...)."
            )
        super().__setattr__(name, value)

    def _open_folder(self, path: Path | None, digest: str | None) -> None:
        """Only rank 0 gets it, but all ranks learn if it cannot be used."""
        folder = self._ranks.from_first(lambda: None if path is None else RunFolder(path, digest))
        self._folder = None if self._ranks.rank else folder

    def _build(
        self,
        given: TrainConfig,
        chain: Transform | None,
        factory: MakeBatch | None,
        networks: MakeNetworks | None,
        saved: Checkpoint | None,
    ) -> None:
        given = setup.with_state_for_critic(given, factory)
        maker = self._maker = EnvMaker(given.env_id, given.env_kwargs, factory, given.device)
        config, batch = setup.start_envs(given, maker, self._ranks)
        if networks is not None:  # The default would be untrue of them.
            config = dataclasses.replace(config, hidden_sizes=None)
        self.config, self.step, self.metrics = config, 0, {}
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._refit: Refit | None = None  # The last one, until it is in the metrics.
        self._display = Progress(0, config.steps, enabled=False)
        self._has_unsaved_updates = False
        spare = SpareEnvs(maker, config, layers_of(batch)[0])
        with setup.closing_on_error(batch, spare), _torch_threads(config.threads):
            self._origin = core_of(batch).origin()
            if saved is not None:
                saved.check_spaces(self._origin)
                saved.restore_env(batch)
            chain = default_chain(config, batch.specs, maker.is_atari) if chain is None else chain
            self.env = TransformedEnv(batch, chain, keep_raw=True)
            share_chains(self.env, self._ranks)
            self._collector = Collector(self.env, config.log_info, self._ranks)
            self.actor, self.critic = setup.make_networks(self.env, config, networks, saved)
            self._has_default_networks = networks is None
            ppo = PPO(self.actor, self.critic, config, self._ranks)
            if saved is not None:
                self._restore(ppo, saved)
            if self._ranks.rank:  # So far, its generators are like those of rank 0.
                seed_globals(self._ranks.own_seed(config.seed, self.step))
            self._first_step = self.step
            is_resumed, self._evaluator = self.step > 0, None
            refitter = (
                Refitter(self.env, spare, ppo, networks, is_resumed) if config.refit else None
            )
            self._learner = Learner(self.env, ppo, refitter, self._after_edit)
            same_actions = functools.partial(check_same_actions, self.env.specs)
            check = same_actions if config.refit else self._learner.fit.check
            self._edits.rehearse(self.env, config.steps, check, config.refit)
            if config.eval_every:
                self._evaluator = Evaluator(self.env, self.actor, spare, config, self._folder)
        self._live = LiveRun(spare, self._learner.follow_edits_alone)

    def _evaluate_if_due(self, before: int) -> None:
        every = self.config.eval_every
        if self._evaluator is not None and every and self.step // every != before // every:
            self._evaluate(self._evaluator)

    def _evaluate(self, evaluator: Evaluator) -> None:
        try:
            own = evaluator.mean_return(self.actor)
        except EndlessEpisodeError:
            own = None
        score = self._ranks.gather(own)[0]  # Each rank evaluates, so that none waits for long.
        if score is None:
            warnings.warn(
                f"The evaluation at step {self.step:,} is left out, because an episode did not "
                "end. Give the env a time limit, such as a StepCounter(max_steps) in the chain.",
                stacklevel=4,
            )
            return
        self.metrics["eval_return"] = score
        self._display.say(f"Evaluated at step {self.step:,}: return {score:.2f}")
        evaluator.keep_if_best(score, self._checkpoint)

    def _edit(self, callback: Callable[[Trainer], object] | None) -> None:
        """Make the edits that are due. If one fails, save the run as it was before them."""
        if not (self._edits.are_due(self._edits_due_by) or callback):
            return
        folder = self._folder
        before = None if folder is None else self._checkpoint()
        with self._saving_if_refused():
            try:
                self._make_planned_edits()
                if callback is not None:
                    callback(self)
                self._learner.follow_edits()
                if folder is not None:
                    self._learner.ppo.check_layers()
            except BaseException as error:
                self._has_unsaved_updates = False
                if before is not None and folder is not None and not isinstance(error, RefitError):
                    folder.save(before)
                raise

    @contextlib.contextmanager
    def _saving_if_refused(self) -> Iterator[None]:
        try:
            yield
        except RefitError:
            self.save()  # Without the edit, which would only be refused again.
            raise

    @property
    def _edits_due_by(self) -> int:
        """Those that fall inside the last rollout come before it, so that it trains on them."""
        config = self.config
        if self._is_finished:
            return -1
        is_last = self.step + config.envs * self._ranks.size * config.rollout_steps >= config.steps
        return config.steps if is_last else self.step

    def _make_planned_edits(self) -> None:
        if self._edits.are_due(due_by := self._edits_due_by):
            for change in self._edits.make_due(self.env.transform, due_by):
                self._display.say(f"Edited the running chain at step {self.step:,}: {change}.")
            self._learner.follow_edits()

    def _after_edit(self, refit: Refit | None) -> None:
        if refit is not None:
            ppo = self._learner.ppo
            vars(self).update(actor=ppo.actor, critic=ppo.critic, _refit=refit)
            self._display.say(f"Refitted the networks at step {self.step:,}: {refit}.")
        self._edits.note(self.env.transform, self.step)
        if self._evaluator is not None:
            self._evaluator.follow_edit(self.actor, refit, self.step)

    def _refit_metrics(self) -> dict[str, float]:
        refit, self._refit = self._refit, None
        return {} if refit is None else {f"refit_{n}": x for n, x in refit._asdict().items()}

    def _checkpoint(self) -> Checkpoint:
        self._edits.note(self.env.transform, self.step)  # Freezing a member is no edit.
        batch, from_factory = self.env.base_env, self._maker.factory is not None
        if from_factory and not batch.is_closed:  # Its chains may have changed.
            self._origin = core_of(batch).origin()
        learner = saved_learner(self._learner.ppo, self._has_default_networks)
        run = {
            "config": saved_options(self.config),
            "step": self.step,
            "metrics": as_json(self.metrics),
            "recent_returns": list(self._recent),
            "chains": self._edits.past,
            "edits": list(self._edits.planned.items()),
        }
        env = saved_env(self.env, self._origin, from_factory)
        return Checkpoint(run | learner.run | env.run, learner.tensors | env.tensors)

    def _restore(self, ppo: PPO, saved: Checkpoint) -> None:
        restore_learner(ppo, saved)
        self.step, self.metrics = saved.run["step"], saved.run["metrics"]
        self._recent.extend(saved.run["recent_returns"])


@contextlib.contextmanager
def _torch_threads(count: int | None) -> Iterator[None]:
    earlier = torch.get_num_threads()
    torch.set_num_threads(count or earlier)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)
