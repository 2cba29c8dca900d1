"""One PPO update, on the public ``GAE`` and ``ClipPPOLoss``."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from pipeline.arrays.values import upload
from pipeline.engine.modes import make_repeatable
from pipeline.envs import EnvBase
from pipeline.envs.policies import Policy
from pipeline.keys import NEXT, RAW, REWARD, VALID, Frame, Key, flatten, nest
from pipeline.models.actor_critic import Actor, Critic
from pipeline.models.fit import keys_read, writes_memory
from pipeline.models.host_sampler import host_sampler
from pipeline.objectives import GAE, explained_variance, policy
from pipeline.objectives.entries import read_valid
from pipeline.objectives.networks import overwrite_fillers
from pipeline.objectives.reductions import mean
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.train import pooled
from pipeline.train.adam import VectorAdam
from pipeline.train.compiled import Compiled
from pipeline.train.defaults import ResolvedConfig
from pipeline.train.gradients import OLD_LOG_PROB, REPORTED, Gradients, OncePerWorld
from pipeline.train.networks import act, acting_on, action_key_of, for_networks
from pipeline.train.ranks import Ranks

_RATE_FACTOR, _LEAST_RATE, _GREATEST_RATE = 1.5, 1e-5, 1e-2  # For target_kl, as in rsl_rl.
_KL_OF_DISTILLED = 0.01
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_FINITE_DATA = (
    "the data is finite, so lower the learning rate, or normalise observations and rewards"
)


class PPO:
    """Improves an actor and a critic.

    Attributes:
        adapted_rate: The learning rate that ``target_kl`` has led to.
        is_distilled: Whether the networks have had a teacher. Such a policy can be far sharper
            than the learning rate expects, so that is lowered for as long as the KL is high.
    """

    def __init__(
        self,
        actor: Any,
        critic: Any,
        config: ResolvedConfig,
        ranks: Ranks,
    ) -> None:
        self.actor, self.critic, self.config, self.ranks = actor, critic, config, ranks
        self.device = torch.empty(0, device=config.device).device
        self.networks = nn.ModuleDict({"actor": actor, "critic": critic}).to(self.device)
        self.optimizer = VectorAdam(self.networks, config.max_grad_norm)
        self._built_as = self._layers()
        self.adapted_rate = torch.tensor(config.learning_rate, device=self.device)
        self.is_distilled = False
        self.gae = GAE(config.gamma, config.lmbda, critic)
        self._critic_remembers = writes_memory(critic)
        # An update has to find from these what they gave while the data was collected.
        self._repeatable = nn.ModuleList([actor, critic] if self._critic_remembers else [actor])
        layers = self._repeatable.modules()
        self._batch_norms = [each for each in layers if isinstance(each, _NORMS) and each.training]
        self._critic_in_loss = OncePerWorld(critic)
        self._gradients = Gradients(
            actor, self._critic_in_loss, config, standardise=ranks.size == 1
        )
        self._through_time = writes_memory(actor) or self._critic_remembers
        compiled = Compiled(self._written_by_policy, self.device) if config.compile else None
        self._compiled_policy = compiled
        self.copy_first_ranks_networks()

    def note_distilled(self) -> None:
        """Begin with the least learning rate, which rises as far as the policy bears it."""
        self.is_distilled = True
        self.adapted_rate = torch.full_like(self.adapted_rate, _LEAST_RATE)

    def copy_first_ranks_networks(self) -> None:
        """Equal gradients keep equal weights, but not what a callback or a layer itself changes."""
        with self.optimizer.as_vector() as weights:
            self.ranks.copy_from_first([weights, *self.networks.buffers()])

    # Collecting.

    def explorer(self, env: EnvBase) -> Policy:
        """Return the policy for one rollout. Log-probabilities cost less later, all at once."""
        make_repeatable(self._repeatable)
        can_use_numpy = env.device.type == "cpu" and not self._critic_remembers
        in_numpy = can_use_numpy and host_sampler(self.actor, env.batch_size.numel())
        return in_numpy or acting_on(self.device, self._explore, env)

    def _explore(self, root: TensorDictBase) -> TensorDictBase:
        if self._compiled_policy is None:
            return self._policy(root)
        for key, value in self._compiled_policy(flatten(root), tuple(root.batch_size)).items():
            root.set(key, value)
        return root

    def _policy(self, root: TensorDictBase) -> TensorDictBase:
        root = act(self.actor, root)
        if not self._critic_remembers:
            return root
        return self.critic.remember(root) if type(self.critic) is Critic else self.critic(root)

    def _written_by_policy(self, root: Frame, batch: tuple[int, ...]) -> Frame:
        return {k: x for k, x in flatten(self._policy(nest(root, batch))).items() if k not in root}

    # Learning.

    def update(
        self, rollout: TensorDictBase, specs: FrameSpecs, learning_rate: float
    ) -> dict[str, float]:
        """Learn from a rollout of ``explorer``. If that goes wrong, learn nothing."""
        self.optimizer.follow_networks()
        self._gradients.follow_networks()
        earlier = self.state_dict()
        data = self.gae(for_networks(rollout.exclude(RAW), self.device))
        metrics = self._judge_collection(data)
        self._critic_in_loss.agents = self._agents_with_one_value(data, specs)
        metrics |= self._learn(self._samples(data, specs), learning_rate)

        # All that the host needs to know comes in one read.
        masks = list(self.actor.masks.values()) if isinstance(self.actor, Actor) else []
        losses = torch.stack([metrics["loss_objective"], metrics["loss_critic"]])
        with self.optimizer.as_vector() as weights:
            is_finite = weights.isfinite().all() & losses.isfinite().all()
        parts = [*metrics.values(), is_finite]
        parts += [self.ranks.sum(mask.faults(data).int()) for mask in masks]
        numbers = torch.cat([part.float().reshape(-1) for part in parts]).tolist()
        was_finite, *faults = numbers[len(metrics) :]
        if any(faults) or not was_finite:
            self.load_state_dict(earlier)
            for index, mask in enumerate(masks):
                mask.raise_for(faults[2 * index :])
            causes = self.ranks.gather(_cause(data, self._keys_read(specs)))
            cause = next(filter(None, causes), _FINITE_DATA)
            raise FloatingPointError(f"The loss turned NaN or infinite: {cause}.")
        self.update_batch_norms(data)
        self.copy_first_ranks_networks()
        return {"learning_rate": learning_rate} | dict(zip(metrics, numbers))

    @torch.no_grad()
    def _judge_collection(self, data: TensorDictBase) -> dict[str, Tensor]:
        """Add the actions' log-probabilities to ``data``, and measure the networks as they are."""
        valid, roots = read_valid(data), data.exclude(NEXT)
        if valid is not None:
            roots = overwrite_fillers(roots, valid)
        heads = policy.heads_of(self.actor.get_dist(roots.copy()), action_key_of(self.actor))
        data.set(OLD_LOG_PROB, policy.log_prob(heads, roots))
        entropy = policy.entropy(heads, data.batch_dims, samples=1).unsqueeze(-1)
        value, target = data["state_value"], data["value_target"]
        if self.ranks.size > 1:
            return pooled.judged(self.ranks, entropy, value, target, valid)
        fit = explained_variance(value, target, valid=valid)
        return {"entropy": mean(entropy, valid), "explained_variance": fit}

    @torch.no_grad()
    def update_batch_norms(self, data: TensorDictBase) -> None:
        """They hold still from the start of a rollout until its update is over, and move here."""
        if not self._batch_norms:
            return
        valid, steps = read_valid(data), data.exclude(NEXT)
        steps = steps.reshape(-1) if valid is None else steps[valid.squeeze(-1)]
        if len(steps) < 2:
            return
        try:
            for layer in self._batch_norms:
                layer.train()
            steps = act(self.actor, steps)
            if self._critic_remembers:
                self.critic(steps)
        finally:
            make_repeatable(self._repeatable)

    def _keys_read(self, specs: FrameSpecs) -> list[Key]:
        return [*keys_read(self.actor, specs), *keys_read(self.critic, specs)]

    def _agents_with_one_value(self, data: TensorDictBase, specs: FrameSpecs) -> int:
        """Return how many agents a world has if the critic gets the same for all, and else 1."""
        if not specs.agent_names or self._through_time:
            return 1
        by_agent = (data[key].movedim(data.ndim - 2, 0) for key in keys_read(self.critic, specs))
        are_alike = all((each == each[0]).all() for each in by_agent)
        are_alike = are_alike and (VALID not in data or bool(data[VALID].all()))
        return 1 if self.ranks.any(not are_alike) else len(specs.agent_names)

    def _samples(self, data: TensorDictBase, specs: FrameSpecs) -> Frame:
        """Return what the loss reads, by env if the networks have memory, and otherwise by step."""
        keys = [*self._keys_read(specs), OLD_LOG_PROB, "advantage", "value_target"]
        keys += chosen_actions(specs)
        if VALID in data:
            keys.append(VALID)
        if self.config.clip_value:
            keys.append("state_value")
        if self._critic_in_loss.agents > 1:  # The agents of one step lie side by side.
            data = data.select(*keys).transpose(-2, -1)
        last = data.batch_dims - 1 - self._through_time
        return {key: data[key].flatten(0, last) for key in keys}

    def _learn(self, samples: Frame, learning_rate: float) -> dict[str, Tensor]:
        reports, target = [], self.config.target_kl
        greatest = _GREATEST_RATE if target else learning_rate
        target = target or (_KL_OF_DISTILLED if self.is_distilled else None)
        for result in self._minibatch_gradients(samples):
            reports.append(result["report"])
            if target is not None:
                kl = result["report"][-1]
                self.adapted_rate = _adapted(self.adapted_rate, kl, target).clamp_max(greatest)
            rate = self.adapted_rate if target else learning_rate
            self.optimizer.descend(result["gradient"], rate)
        adapted = {"learning_rate": self.adapted_rate} if target else {}
        return adapted | dict(zip(REPORTED, torch.stack(reports).mean(0)))

    def _minibatch_gradients(self, samples: Frame) -> Iterator[Frame]:
        """Yield each minibatch's ``Gradients``, for the weights that the networks have by then."""
        count, *time = samples[OLD_LOG_PROB].shape
        size = max(1, self.config.minibatch_size // time[0]) if time else self.config.minibatch_size

        def gradient(rows: Tensor, **replaced: Tensor) -> Frame:
            minibatch = {key: x.index_select(0, rows) for key, x in samples.items()}
            return self._gradients.of(minibatch | replaced, (len(rows), *time))

        for _ in range(self.config.epochs):
            minibatches = _shuffled(count, size, self._critic_in_loss.agents, self.device)
            if self.ranks.size == 1:
                yield from map(gradient, minibatches)
                continue
            advantages = pooled.standardised_advantages(self.ranks, samples, minibatches)
            for rows, (advantage, share) in zip(minibatches, advantages):
                own = gradient(rows, advantage=advantage)
                total = self.ranks.sum(torch.cat([own["gradient"], own["report"]]) * share)
                vector, report = total.split([len(own["gradient"]), len(REPORTED)])
                yield {"gradient": vector.to(own["gradient"].dtype), "report": report}

    # The state.

    def _layers(self) -> list[object]:
        kinds = [(name, type(module)) for name, module in self.networks.named_modules()]
        return [*kinds, *((name, x.shape) for name, x in self.networks.named_parameters())]

    def check_layers(self) -> None:
        """Raise if networks that are built anew could not stand in for these."""
        if self._layers() != self._built_as:
            raise ValueError(
                "Layers of the networks have been replaced by others, so a checkpoint would not "
                "load. Start a new run with networks=."
            )

    def state_dict(self) -> dict[str, Tensor]:
        """Return copies of the networks' and the optimiser's tensors."""
        state = self.networks.state_dict()
        state |= {f"optimizer.{name}": tensor for name, tensor in self.optimizer.moments.items()}
        state["optimizer.adapted_rate"] = self.adapted_rate
        return {name: tensor.clone() for name, tensor in state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        own = {name: x for name, x in state.items() if name.startswith(("actor.", "critic."))}
        self.networks.load_state_dict(own)
        for name, tensor in self.optimizer.moments.items():
            tensor.copy_(state[f"optimizer.{name}"])
        self.adapted_rate = state.get("optimizer.adapted_rate", self.adapted_rate).to(self.device)


def _shuffled(count: int, size: int, together: int, device: torch.device) -> list[Tensor]:
    """Return the rows of each minibatch. Each run of ``together`` rows stays in one."""
    order = upload(torch.randperm(count // together), device)
    if together == 1:
        return list(order.split(size))
    rows = order[:, None] * together + torch.arange(together, device=device)
    return [each.flatten() for each in rows.tensor_split(min(math.ceil(count / size), len(rows)))]


def _adapted(rate: Tensor, kl: Tensor, target: float) -> Tensor:
    lower = (rate / _RATE_FACTOR).clamp_min(_LEAST_RATE)
    higher = rate * _RATE_FACTOR
    return torch.where(kl > 2 * target, lower, higher.where((kl < target / 2) & (kl > 0), rate))


def _cause(data: TensorDictBase, inputs: list[Key]) -> str | None:
    for key in (*inputs, REWARD):
        if not (
            data[NEXT, key].isfinite().all() and data.get(key, torch.ones(())).isfinite().all()
        ):
            return f"the env or the chain gave NaN or infinity for {key!r}"
    return None
