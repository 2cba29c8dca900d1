"""Learning from a dataset, which is a teacher that has already been asked."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType

from pipeline.engine.modes import evaluating, interacting, plain_torch, restoring_modes
from pipeline.engine.plan import resolve
from pipeline.engine.recorded.fitting import fitted_copies
from pipeline.keys import DONE, NEXT, STEP_INDEX, flatten, join, nest
from pipeline.models.support import support_for
from pipeline.objectives import policy
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import is_continuous
from pipeline.train.distilling.demonstrations import Demonstrations, check_are_allowed
from pipeline.train.distilling.lessons import Answers, with_memory
from pipeline.train.distilling.playing import Watch
from pipeline.train.distilling.student import Student
from pipeline.train.networks import act, action_key_of, for_networks
from pipeline.train.ppo import PPO
from pipeline.train.refits.chains import Chains
from pipeline.train.refits.raw_steps import unordered
from pipeline.train.refits.replays import roots_from
from pipeline.transforms import Compose
from pipeline.transforms.base import take_statistics

_HELD_OUT, _LEAST_ROUNDS = 0.1, 20
_LEAST_MINIBATCHES, _MOST_MINIBATCHES = 2000, 40_000  # By default, and within at least one pass.
_MOST_ELEMENTS, _JUDGED_AT_ONCE = 2**26, 1024  # The first is of the observations in one round.
_ROW_STEPS = 512  # Episodes lie end to end, and are cut into rows that run side by side.


@restoring_modes
def clone(data: Demonstrations, chains: Chains, ppo: PPO, watch: Watch) -> dict[str, float | None]:
    """Fit the chains to the data, and the actor to its actions. Return the metrics."""
    steps = data.steps.to(chains.base_specs[DONE].device)
    take_statistics(fitted_copies(chains.new(), steps, chains.base_specs, "env", pad=False))
    generator = np.random.default_rng(ppo.config.seed)  # All ranks choose the same episodes.
    episodes = generator.permutation(len(data.edges) - 1)
    held_out, taught = np.split(
        episodes, [min(math.ceil(_HELD_OUT * len(episodes)), len(episodes) - 1)]
    )
    with plain_torch(inference=False):
        course = _Course(data, chains, ppo, taught)
        course.teach(generator, watch)
        return {
            "clone_loss": course.loss_on(taught),
            "clone_loss_held_out": course.loss_on(held_out) if len(held_out) else None,
        }


class _Course:
    """Each round takes some episodes through the chain, whose random transforms so draw anew."""

    def __init__(self, data: Demonstrations, chains: Chains, ppo: PPO, taught: np.ndarray) -> None:
        self._data, self._taught, self._config, self._device = data, taught, ppo.config, ppo.device
        self._chain, self._base = chains.new().shared_copy(frozen=True), chains.base_specs
        self._networks = networks = ppo.actor, ppo.critic
        after = self._chain.transform_specs(self._base)
        self._support = resolve(Compose(*support_for(after, networks).values()), after).bind()
        specs = self._support.after

        elements = sum(specs[key].shape.numel() for key in specs.observation_keys)
        lengths = data.lengths(taught)
        self._samples, self._in_a_round = int(lengths.sum()), max(_MOST_ELEMENTS // elements, 1)
        most = min(self._samples, self._in_a_round + int(lengths.max()))
        sequence = min(ppo.config.rollout_steps, int(lengths.max()))
        self._student = Student(networks, ppo.config, ppo.ranks, specs, sequence, most + _ROW_STEPS)
        if self._student.has_memory and STEP_INDEX not in data.steps:
            raise ValueError('Networks with memory need episodes, along a dimension named "time".')

    def teach(self, generator: np.random.Generator, watch: Watch) -> None:
        student, ranks = self._student, self._student.ppo.ranks
        a_pass = self._samples / student.size / ranks.size
        usual = max(np.clip(student.passes * a_pass, _LEAST_MINIBATCHES, _MOST_MINIBATCHES), a_pass)
        epochs = self._config.clone_epochs
        count = math.ceil(usual if epochs is None else epochs * a_pass)
        rounds = min(max(_LEAST_ROUNDS, math.ceil(self._samples / self._in_a_round)), count)
        shuffled = (generator.permutation(self._taught) for _ in itertools.count())
        groups = itertools.chain.from_iterable(map(self._groups, shuffled))
        for share, episodes in zip(np.array_split(np.arange(count), rounds), groups):
            roots, answers = self._lessons(episodes)
            student.add(roots, answers)
            if share[-1] < count - 1:  # The last round is to fit what stays.
                student.ppo.update_batch_norms(roots)
            student.study(len(share), count, lambda: watch(student.studied, count))
        watch(count, count)
        student.finish()

    def _groups(self, episodes: np.ndarray) -> Iterator[np.ndarray]:
        """Split them into about equal parts, each small enough for a round."""
        ends = self._data.lengths(episodes).cumsum()
        parts = math.ceil(ends[-1] / self._in_a_round)
        cuts = np.searchsorted(ends, ends[-1] * np.arange(1, parts) / parts)
        return (each for each in np.split(episodes, cuts) if len(each))

    def _lessons(self, episodes: np.ndarray) -> tuple[TensorDict, Answers]:
        """Return what the networks get in these episodes, cut into rows, and the answers."""
        raw = self._data.steps_of(episodes).to(self._base[DONE].device)
        seen, specs = self._chain(raw, self._base, actions="env"), self._support.before
        check_are_allowed(seen, specs)
        sequence = self._student.length
        length = max(min(len(raw), _ROW_STEPS) // sequence, 1) * sequence
        places = torch.arange(math.ceil(len(raw) / length) * length).reshape(-1, length)
        leaves = {key: seen[key] for key in (*specs.observation_keys, *chosen_actions(specs))}
        leaves |= {DONE: specs[DONE].zero(len(raw))} | flatten(raw.select(STEP_INDEX, strict=False))
        steps = nest({key: x[places % len(raw)] for key, x in leaves.items()}, places.shape)
        roots = steps.exclude(STEP_INDEX)
        if self._support.steps:
            later = {
                join(NEXT, k): seen[k][(places + 1) % len(raw)] for k in specs.observation_keys
            }
            roots = roots_from(self._support, nest(flatten(steps) | later, places.shape))
        with evaluating(self._networks):
            roots = with_memory(for_networks(roots, self._device), steps, self._networks)
        actions = {key: roots[key] for key in chosen_actions(specs)}
        return roots, Answers(actions, {}, (places < len(raw))[..., None], None)

    def loss_on(self, episodes: np.ndarray) -> float:
        """Return the mean squared error of continuous actions, plus the cross-entropy of others."""
        self._chain.eval()
        roots, answers = self._lessons(next(self._groups(episodes)))
        steps = unordered(roots)[: int(answers.known.sum())]
        actor, total = self._networks[0], 0.0
        for part in steps.split(_JUDGED_AT_ONCE):
            with evaluating([actor]), interacting(InteractionType.DETERMINISTIC):
                heads = policy.heads_of(actor.get_dist(part.copy()), action_key_of(actor))
                taken = act(actor, part.copy())
            for key, head in heads.items():
                if is_continuous(self._support.after[key]):
                    total += float((taken[key] - part[key]).square().mean()) * len(part)
                else:
                    total -= float(head.log_prob(part[key]).sum())
        return total / len(steps)
