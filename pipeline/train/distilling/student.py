"""Fitting an actor and a critic to a teacher's answers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Distribution

from pipeline.arrays.values import upload
from pipeline.engine.modes import make_repeatable
from pipeline.keys import NEXT, TIME, VALID, Frame, Key, join, nest
from pipeline.models.actor_critic import share_features
from pipeline.models.encoder import is_image
from pipeline.models.fit import keys_read, writes_memory
from pipeline.objectives import GAE, policy
from pipeline.objectives.networks import overwrite_fillers, predict_value, run
from pipeline.specs import FrameSpecs
from pipeline.specs.masks import is_continuous
from pipeline.specs.spec import bounds_of, effective
from pipeline.train.defaults import ResolvedConfig
from pipeline.train.distilling.lessons import Answers
from pipeline.train.networks import action_key_of
from pipeline.train.ppo import PPO
from pipeline.train.ranks import Ranks
from pipeline.train.refits.raw_steps import unordered

_TARGETS, _KNOWN, _VALUE = "_targets", "_known", "_value"
_MOST_BYTES = 2**30
_LAMBDA = 0.98  # Above PPO's, so that a new critic needs fewer rounds to look far ahead.
_INSIDE = 0.995  # Of the way to a bound, at which a squashed distribution still has a density.
_LEAST_SPREAD = 0.1  # Of the one that the student has at first.
_MOST_SPREAD = 3  # Times the median distance of the draws from the likeliest action.
_IMPOSSIBLE = -1e8  # The log-probability of an action that the student's mask forbids.
# Under a teacher without a distribution, it leaves the other choices a few percent for exploring.
_ENTROPY_COEFF = 0.35
# Each sample pays for this many in minibatches. Images cost far more, and are learned slower.
_PASSES, _LEARNING_RATE = 120, 3e-3
_PASSES_ON_IMAGES, _LEARNING_RATE_ON_IMAGES = 10, 5e-4
_MINIBATCH, _MINIBATCH_OF_IMAGES, _MINIBATCHES_IN_A_PASS = 256, 64, 200
_LEAST_SEQUENCES, _MINIBATCHES_BETWEEN_PAUSES = 4, 50


class Student:
    """Keeps the latest lessons that fit in a gibibyte, as sequences of ``length`` steps.

    Args:
        specs: Those of its env.
        samples: How many it will be given in all.

    Attributes:
        ppo: Has the networks and their optimiser, and explores.
        size: The samples in a minibatch.
        passes: How often it usually has to see each sample.
        studied: The minibatches so far.
    """

    def __init__(
        self,
        networks: Any,
        config: ResolvedConfig,
        ranks: Ranks,
        specs: FrameSpecs,
        length: int,
        samples: int,
    ) -> None:
        actor, critic = networks
        self._training = [x for each in networks for x in each.modules() if x.training]
        self.ppo = PPO(actor, critic, dataclasses.replace(config, compile=False), ranks)
        make_repeatable(actor)
        self._specs, self._gae = specs, GAE(config.gamma, _LAMBDA, critic)
        self._keys = [*keys_read(actor, specs), *keys_read(critic, specs)]
        self.has_memory = writes_memory(actor) or writes_memory(critic)
        self.length, self._most = length if self.has_memory else 1, samples
        size = max(samples // _MINIBATCHES_IN_A_PASS, _MINIBATCH)
        self.passes, self._rate = _PASSES, _LEARNING_RATE
        if any(is_image(specs[key]) for key in self._keys):
            size = _MINIBATCH_OF_IMAGES
            self.passes, self._rate = _PASSES_ON_IMAGES, _LEARNING_RATE_ON_IMAGES
        self.size, self.studied = max(size, _LEAST_SEQUENCES * self.length), 0
        self._lessons: Frame = {}
        self._added = self._fitted = 0
        self._spreads: Frame = {}
        self._limits: dict[Key, tuple[Tensor, Tensor]] = {}
        self._has_values = self._is_told_spread = False

    # Lessons.

    @torch.no_grad()
    def add(self, data: TensorDictBase, answers: Answers) -> None:
        """Keep ``[rows, time]`` of its inputs. Without values, a rollout teaches the critic."""
        device, roots = self.ppo.device, data.exclude(NEXT)
        if VALID in data:
            roots = overwrite_fillers(roots, data[VALID])
        if not self._lessons:
            self._has_values, self._is_told_spread = answers.values is not None, bool(answers.draws)
            self._look_at_heads(roots[:16, :16])
        lesson = {key: roots[key] for key in self._keys} | {_KNOWN: answers.known.to(device)}
        for key, likeliest in answers.likeliest.items():
            draws = answers.draws[key].to(device) if answers.draws else None
            lesson[join(_TARGETS, key)] = self._targets(key, likeliest.to(device), draws)
        if answers.values is not None:
            lesson[_VALUE] = answers.values
        elif NEXT in data:
            lesson[_VALUE] = self._gae(data)["value_target"]
        else:
            lesson[_VALUE] = torch.full(lesson[_KNOWN].shape, torch.nan, device=device)
        self._store(lesson)

    def _look_at_heads(self, roots: TensorDictBase) -> None:
        """Note how far each continuous action spreads at first, and if it keeps to its bounds."""
        for key, head in self._heads(unordered(roots)).items():
            if is_continuous(spec := effective(self._specs[key])):
                self._spreads[key] = (head.sample() - head.sample()).square().mean(0).div(2).sqrt()
                if (bounds := bounds_of(spec)) and not _reaches_beyond(head, bounds):
                    low, high = (side.to(self._spreads[key]) for side in bounds)
                    self._limits[key] = low, high

    def _targets(self, key: Key, likeliest: Tensor, draws: Tensor | None) -> Tensor:
        """Return as ``[rows, time, targets]`` the actions that it is to find likely."""
        centre = likeliest.unsqueeze(2)
        if key not in self._spreads:
            return centre if draws is None else torch.cat([centre, draws], 2)
        # Two points have the mean and the variance of the draws, and none of their noise.
        spread = self._spreads[key]
        if draws is not None:
            # A draw that is out of the student's reach can come back huge, and bins may not vary.
            usual = _MOST_SPREAD * (draws - centre).abs().median(2, keepdim=True).values
            spread = draws.std(2, keepdim=True).minimum(usual).maximum(_LEAST_SPREAD * spread)
        if key in self._limits:
            low, high = self._limits[key]
            margin = ((high - low) * (1 - _INSIDE) / 2).nan_to_num(posinf=1e-6)
            centre = centre.clamp(low + margin, high - margin)
            spread = spread.minimum((centre - low).minimum(high - centre) / 2)
        return torch.cat([centre - spread, centre + spread], 2)

    def _store(self, lesson: Frame) -> None:
        length, time = self.length, lesson[_KNOWN].shape[1]
        shape = (-1, length) if self.has_memory else (-1,)
        pieces = {k: x[:, time % length :].reshape(shape + x.shape[2:]) for k, x in lesson.items()}
        if not self._lessons:
            size = sum(x[0].numel() * x.element_size() for x in pieces.values())
            room = max(min(self._most // length, _MOST_BYTES // size), 1)
            self._lessons = {key: x.new_empty(room, *x.shape[1:]) for key, x in pieces.items()}
        room = len(self._lessons[_KNOWN])
        count = min(len(pieces[_KNOWN]), room)
        places = upload((self._added + torch.arange(count)) % room, self.ppo.device)
        for key, x in pieces.items():
            self._lessons[key][places] = x[-count:].to(self._lessons[key].dtype)
        self._added += count

    # Fitting.

    def study(self, count: int, total: int, pause: Callable[[], object]) -> None:
        """Learn from ``count`` minibatches, at a rate that falls to zero after ``total`` in all."""
        for index, places in enumerate(self._minibatches(count)):
            self._learn(places, self._rate * (1 - self.studied / total))
            self.studied += 1
            if not index % _MINIBATCHES_BETWEEN_PAUSES:
                pause()
        self._check_finite()

    def finish(self) -> None:
        self.ppo.copy_first_ranks_networks()
        for module in self._training:  # PPO tells by this which layers keep batch statistics.
            module.training = True

    def _minibatches(self, count: int) -> list[Tensor]:
        """Return the places of each. Its first half is from the lessons since the last call."""
        room, half = len(self._lessons[_KNOWN]), self.size // self.length // 2
        new, self._fitted = min(self._added - self._fitted, room), self._added
        recent = self._added - 1 - torch.randint(new, (count, half))
        every = torch.randint(min(self._added, room), (count, half))
        return list(upload(torch.cat([recent % room, every], 1), self.ppo.device))

    def _learn(self, places: Tensor, learning_rate: float) -> None:
        ppo = self.ppo
        with torch.enable_grad():
            loss = self._loss({key: x.index_select(0, places) for key, x in self._lessons.items()})
            every = list(ppo.networks.parameters())
            trained = [each for each in every if each.requires_grad]
            found = dict(zip(trained, torch.autograd.grad(loss, trained, materialize_grads=True)))
        parts = [found[x] if x.requires_grad else torch.zeros_like(x) for x in every]
        gradient = ppo.ranks.sum(torch.cat([part.reshape(-1) for part in parts]))
        ppo.optimizer.descend(gradient / ppo.ranks.size, learning_rate)

    def _check_finite(self) -> None:
        with self.ppo.optimizer.as_vector() as weights:
            if not weights.isfinite().all():
                lessons = {key: x[: self._added] for key, x in self._lessons.items()}
                odd = [key for key in self._keys if not lessons[key].isfinite().all()]
                cause = f"The chain gives NaN or infinity for {odd[0]!r}." if odd else ""
                raise FloatingPointError(f"The student's loss turned NaN or infinite. {cause}")

    def _loss(self, minibatch: Frame) -> Tensor:
        actor, critic, known = self.ppo.actor, self.ppo.critic, minibatch[_KNOWN][..., 0]
        names = [None, TIME] if self.has_memory else None
        data = nest({key: minibatch[key] for key in self._keys}, known.shape, names=names)
        share_features(actor, critic, data)
        loss = known.new_zeros((), dtype=torch.float32)
        for key, head in self._heads(data).items():
            targets = minibatch[join(_TARGETS, key)].movedim(known.ndim, 0)
            likelihoods = policy.joint([head.log_prob(targets)], known.ndim + 1)
            loss = loss - _mean(likelihoods, known & (likelihoods > _IMPOSSIBLE))
            if not (self._is_told_spread or key in self._spreads):
                entropy = policy.entropy({key: head}, known.ndim, samples=1)
                loss = loss - _ENTROPY_COEFF * _mean(entropy, known)
        wanted = minibatch[_VALUE][..., 0]
        counted = known & ~wanted.isnan()
        if not self._has_values:  # Older targets are those of a worse policy, and a worse critic.
            counted[len(counted) // 2 :] = False
        wanted = wanted.where(counted, 0)
        errors = predict_value(critic, data.copy(), "state_value")[..., 0] - wanted
        # Large values must not take over the layers that the critic shares with the actor.
        return loss + _mean(errors.square(), counted) / (1 + _mean(wanted.square(), counted)).sqrt()

    def _heads(self, data: TensorDictBase) -> policy.Heads:
        actor = self.ppo.actor
        return policy.heads_of(run(actor, actor.get_dist, data.copy()), action_key_of(actor))


def _mean(terms: Tensor, counted: Tensor) -> Tensor:
    return terms.where(counted, 0).sum() / counted.expand_as(terms).sum().clamp_min(1)


def _reaches_beyond(head: Distribution, bounds: tuple[Tensor, Tensor]) -> bool:
    """Whether actions outside the bounds have a density, which tells one from another."""
    sample = head.sample()
    low, high = (side.to(sample) for side in bounds)
    edge, outward = high.where(high.isfinite(), low), torch.where(high.isfinite(), 1, -1)
    if not edge.isfinite().any():
        return True
    try:
        near, far = (
            head.log_prob(sample.where(~edge.isfinite(), edge + outward * x)) for x in (1, 2)
        )
    except ValueError:
        return False
    return bool(near.isfinite().all() and far.isfinite().all() and not near.equal(far))
