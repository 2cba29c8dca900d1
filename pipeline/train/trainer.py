"""The training loop, and the state that lets it stop and go on."""

from __future__ import annotations

import contextlib
import dataclasses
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
from pipeline.engine.recorded.batches import Batches, Recorded
from pipeline.envs import TransformedEnv
from pipeline.envs.base import core_of
from pipeline.envs.transformed import chain_core_of, layers_of
from pipeline.models.fit import Fit
from pipeline.seeds import seed_globals
from pipeline.train import setup
from pipeline.train.chain_changes import change_chain
from pipeline.train.chain_files import parse_chain, read_chain
from pipeline.train.collector import Collector
from pipeline.train.config import TrainConfig
from pipeline.train.defaults import ResolvedConfig, default_chain
from pipeline.train.distilling.demonstrations import as_dataset
from pipeline.train.distilling.teachers import Source
from pipeline.train.edits import Edits, undone_if_raising
from pipeline.train.evaluation import EndlessEpisodeError
from pipeline.train.evaluator import Evaluator
from pipeline.train.learner import Learner, share_chains
from pipeline.train.live_runs import LiveRun
from pipeline.train.networks import MakeNetworks
from pipeline.train.ppo import PPO
from pipeline.train.progress import Progress
from pipeline.train.ranks import Ranks, ranks_for
from pipeline.train.refits.of_run import Host, Refitter
from pipeline.train.refits.refusals import FAILURES, RefitError
from pipeline.train.refits.reports import Report
from pipeline.train.runs.checkpoints import Checkpoint, Folder
from pipeline.train.runs.folder import RunFolder
from pipeline.train.runs.metrics import MetricsLog, as_json
from pipeline.train.runs.requests import oldest_request
from pipeline.train.runs.saved_chains import chain_to_config
from pipeline.train.saved_parts import restore_learner, saved_learner, saved_options
from pipeline.train.saver import Saver
from pipeline.train.signals import deferred_signals
from pipeline.train.simulators import EnvMaker, MakeBatch, without_module
from pipeline.train.spare_envs import SpareEnvs
from pipeline.train.warm_start import WarmStart
from pipeline.transforms import Transform

RECENT_EPISODES = 20
_FIXED_PARTS = {"actor": "networks", "critic": "networks", "env": "env"}


class _Abandoned(BaseException):
    """A refit gives way to a signal that ``train`` has put off."""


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
        start_from: A teacher, which is distilled into the new networks at once: the folder of a
            run, a policy from ``load_policy``, a pair ``(chain, policy)`` as ``from_sb3`` gives it,
            or a function that takes a batch of the env's own roots and sets their ``"action"`` in
            the env's units. Or a dataset with the env's actions, to which the chain is fitted too:
            what ``fit`` or ``from_columns`` takes, or a Minari dataset or its id.
        progress: Show how that distilling goes.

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
    _signals: list[int]
    _learner: Learner
    _collector: Collector
    _live: LiveRun
    _saver: Saver
    _evaluator: Evaluator | None

    def __init__(
        self,
        config: TrainConfig,
        *,
        transform: Transform | None = None,
        env: MakeBatch | None = None,
        networks: MakeNetworks | None = None,
        distributed: bool | None = None,
        start_from: Source | Recorded | None = None,
        progress: bool = False,
    ) -> None:
        if not isinstance(config, TrainConfig):
            raise TypeError(f"Trainer takes a TrainConfig, but got {config!r}.")
        if transform is not None and config.chain is not None:
            raise ValueError("Give the chain as transform or as config.chain, not both.")
        if networks is not None:
            setup.refuse_network_options(config)
        if config.refit_steps is not None and not config.refit and start_from is None:
            raise ValueError("refit_steps would do nothing without refit. Leave it out.")
        if config.steps == 0 and start_from is None:
            raise ValueError("steps must be at least 1, unless the run has start_from.")
        teacher: Any = as_dataset(start_from) or start_from
        if config.clone_epochs is not None and not isinstance(teacher, Batches):
            raise ValueError("clone_epochs would do nothing without a dataset as start_from.")
        self._ranks = ranks_for(vars(config), distributed)
        self._open_folder(config.out, None)
        files = sorted(config.chain_at.items())
        self._edits = Edits({step: chain_to_config(read_chain(file)) for step, file in files})
        chain = read_chain(config.chain) if config.chain else transform
        self._had_teacher, self._has_cold_critic = teacher is not None, False
        self._build(config, chain, env, networks, None, teacher, progress)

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
        refit_steps: int | None = None,
        chain: Folder | None = None,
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
            refit, refit_max_kl, refit_steps, ray: New values for these options.
            chain: A JSON chain to change to, as an edit that the networks then follow.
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
            "ray": ray,
            "refit": refit,
            "refit_max_kl": refit_max_kl,
            "refit_steps": refit_steps,
        }
        changes: dict[str, Any] = {"refit_max_kl": None} if refit is False else {}
        changes |= {name: value for name, value in given.items() if value is not None}
        wanted = None if chain is None else read_chain(Path(chain))
        self = cls.__new__(cls)
        self._ranks = ranks
        self._open_folder(Path(run), saved.digest)
        self._edits = Edits(dict(saved.run["edits"]), saved.run["chains"])
        config = dataclasses.replace(config, **changes)
        self._had_teacher = saved.run.get("had_teacher", False)
        self._has_cold_critic = saved.run.get("has_cold_critic", False)
        self._build(config, saved.chain(transform), env, networks, saved)
        if wanted is not None:
            change_chain(self.env.transform, chain_to_config(wanted))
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
            deferred_signals() as self._signals,
            contextlib.nullcontext() if self._folder is None else self._folder.locked(),
            _torch_threads(config.threads),
            Progress(self.step, config.steps, progress and not ranks.rank) as self._display,
        ):
            try:
                with contextlib.suppress(_Abandoned):
                    self._train(callback)
            finally:
                self._signals = []
            self._learner.ppo.copy_first_ranks_networks()
            self.save()
            ranks.wait()
        if self.step > self._first_step and not ranks.rank:
            self._collector.warn_of_unseen_info()
        return self.metrics

    def _train(self, callback: Callable[[Trainer], object] | None) -> None:
        self._learner.follow_edits()
        self.save()
        log = None if self._folder is None else MetricsLog(self._folder.path, self.step)
        self._edit(None)
        if self._is_finished:  # An edit may have come with resuming.
            self._end_turn(log)
        while not (self._is_finished or self._is_interrupted()):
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
            self._answer_request(log)
            self._end_turn(log)

    def _end_turn(self, log: MetricsLog | None) -> None:
        if self._is_finished and self._evaluator and self._evaluator.best_is_outdated:
            self._evaluate(self._evaluator)
        self._log_refits(log)
        if time.monotonic() - self._saved_at >= self.config.checkpoint_seconds:
            self.save()

    def _is_interrupted(self) -> bool:
        if is_interrupted := self._ranks.any(bool(self._signals)):
            self._signals.append(signal.SIGINT)  # For a rank that got no signal itself.
        return is_interrupted

    @restoring_modes
    def update(self) -> dict[str, Any]:
        """Make the edits that are due, learn from one rollout, and return the metrics.

        It writes no files, other than to keep the run before an edit that loses something.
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

        of_cloning = {} if self.step else self.metrics
        self.step += envs * length
        self._has_cold_critic = False
        self._recent.extend(returns)
        seconds = max(self._ranks.gather(time.perf_counter() - started))
        self.metrics = of_cloning | {
            "step": self.step,
            "seconds": self.metrics.get("seconds", 0.0) + seconds,
            "steps_per_second": envs * length / seconds,
            "episodes": self.metrics.get("episodes", 0) + len(returns),
            "mean_return": statistics.fmean(self._recent) if self._recent else None,
            **losses,
            **of_rollout,
            "returns": returns,
        }
        self._log_refits(None)
        self._has_unsaved_updates = True
        self._note_env()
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
            self._folder.save(self._saver.checkpoint())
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
        teacher: Source | Batches | None = None,
        progress: bool = False,
    ) -> None:
        given = setup.with_state_for_critic(given, factory)
        maker = EnvMaker(given.env_id, given.env_kwargs, factory, given.device)
        config, batch = setup.start_envs(given, maker, self._ranks)
        if networks is not None:  # The default would be untrue of them.
            config = dataclasses.replace(config, hidden_sizes=None)
        self.config, self.step, self.metrics = config, 0, {}
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._reports: list[Report] = []  # Until they are in the metrics.
        self._signals = []
        self._display = Progress(0, config.steps, enabled=False)
        self._has_unsaved_updates = False
        spare = SpareEnvs(maker, config, layers_of(batch)[0])
        with setup.closing_on_error(batch, spare), _torch_threads(config.threads):
            origin = core_of(batch).origin()
            if saved is not None:
                saved.check_spaces(origin)
                saved.restore_env(batch)
            chain = default_chain(config, batch.specs, maker.is_atari) if chain is None else chain
            self.env = TransformedEnv(batch, chain, keep_raw=True)
            share_chains(self.env, self._ranks)
            from_factory = factory is not None
            self._saver = Saver(self.env, origin, from_factory, self._edits, self._saved_progress)
            self._collector = Collector(self.env, config.log_info, self._ranks)
            self.actor, self.critic = setup.make_networks(self.env, config, networks, saved)
            self._has_default_networks = networks is None
            ppo = PPO(self.actor, self.critic, config, self._ranks)
            if saved is not None:
                self._restore(ppo, saved)
            if self._ranks.rank:  # So far, its generators are like those of rank 0.
                seed_globals(self._ranks.own_seed(config.seed, self.step))
            self._first_step = self.step
            fit = Fit(chain_core_of(self.env).specs_after_chain(), self.actor, self.critic)
            self._edits.rehearse(self.env, config.steps, None if config.refit else fit)
            if teacher is not None or self._has_cold_critic:
                start = WarmStart(self.env, spare, ppo, networks, self._has_cold_critic)
                ppo = start.run(teacher, self.step < config.steps, progress)
                self.metrics, self._reports = self.metrics | start.metrics, start.reports
                self._has_cold_critic, self._has_unsaved_updates = start.has_cold_critic, True
            refitter, self._evaluator = None, None
            if config.refit:
                has_learned = self.step > 0 or self._had_teacher
                host = Host(self._watch_refit, self._keeper, self._had_teacher)
                refitter = Refitter(self.env, spare, ppo, networks, host, has_learned)
            self._learner = Learner(self.env, ppo, refitter, self._after_edit)
            self._note_env()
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
        evaluator.keep_if_best(score, self._saver.checkpoint)

    def _edit(self, callback: Callable[[Trainer], object] | None) -> None:
        """Make the edits that are due. If one fails, save the run as it was before them."""
        if not (self._edits.are_due(self._edits_due_by) or callback):
            return
        folder = self._folder
        before = None if folder is None else self._saver.checkpoint()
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
        """They stay in the plan until they are made or refused, so that a stop loses none."""
        if not self._edits.are_due(due_by := self._edits_due_by):
            return
        for change in self._edits.make_due(self.env.transform, due_by):
            self._announce_edit(change)
        try:
            self._learner.follow_edits()
        except RefitError:
            self._edits.planned = self._edits.after(due_by)
            raise
        self._edits.planned = self._edits.after(due_by)

    def _answer_request(self, log: MetricsLog | None) -> None:
        """Make the edit that ``edit_run`` waits for. Whatever is wrong with it, the run goes on."""
        folder = self._folder
        request = self._ranks.from_first(lambda: oldest_request(folder.path) if folder else None)
        if request is None:
            return
        earlier = len(self._reports)
        try:
            with undone_if_raising(self.env):
                wanted = chain_to_config(parse_chain(request.content, "file"))
                text = self._announce_edit(change_chain(self.env.transform, wanted))
                self._learner.follow_edits()
        except FAILURES as error:
            is_applied, text = False, str(error)
            self._display.say(f"Refused a chain at step {self.step:,}. {text}")
        else:
            is_applied = True
            text += "".join(f"\nRefitted the networks: {each}" for each in self._reports[earlier:])
            self._log_refits(log)
            self.save()
        if folder is not None:
            request.answer(is_applied, text)

    def _announce_edit(self, change: str) -> str:
        text = f"Edited the running chain at step {self.step:,}: {change}."
        self._display.say(text)
        return text

    def _watch_refit(self, steps: int, budget: int) -> None:
        self._display.show_refit(steps, budget)
        if self._is_interrupted():
            raise _Abandoned

    def _keeper(self) -> contextlib.AbstractContextManager[None]:
        if self._folder is None:
            return contextlib.nullcontext()
        return self._saver.keeper(self._folder, self._edits_due_by)

    def _after_edit(self, report: Report | None) -> None:
        if report is not None:
            ppo = self._learner.ppo
            vars(self).update(actor=ppo.actor, critic=ppo.critic)
            self._reports.append(report)
            if report.loses:  # It was dear, so the next chance to save is taken.
                self._has_unsaved_updates, self._saved_at = True, -math.inf
            self._display.end_refit()
            self._display.say(f"Refitted the networks at step {self.step:,}: {report}")
        self._edits.note(self.env.transform, self.step)
        self._note_env()
        if self._evaluator is not None:
            self._evaluator.follow_edit(self.actor, report, self.step)

    def _log_refits(self, log: MetricsLog | None) -> None:
        while self._reports:
            self._reports.pop(0).add_to(self.metrics)
        if log:
            log.amend(self.metrics)

    def _note_env(self) -> None:
        if self._folder is not None and self.config.refit:
            self._saver.note_env(self.step)

    def _saved_progress(self) -> Checkpoint:
        learner = saved_learner(self._learner.ppo, self._has_default_networks)
        run = {
            "config": saved_options(self.config),
            "step": self.step,
            "metrics": as_json(self.metrics),
            "recent_returns": list(self._recent),
            "had_teacher": self._had_teacher,
            "has_cold_critic": self._has_cold_critic,
        }
        return Checkpoint(run | learner.run, learner.tensors)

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
