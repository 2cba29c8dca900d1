"""One PPO update, and the optimiser that it keeps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim.adam import adam

from pipeline.models.networks import Actor, Critic, joint_log_prob
from pipeline.objectives import (
    GAE,
    clipped_surrogate_loss,
    explained_variance,
    standardize_advantage,
    value_loss,
)
from pipeline.objectives.losses import estimated_kl
from pipeline.train.defaults import ResolvedConfig

_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-5, "weight_decay": 0.0}
_ADAM |= {"amsgrad": False, "maximize": False, "fused": True}


class PPO:
    """Improves an actor and a critic."""

    def __init__(self, actor: Actor, critic: Critic, config: ResolvedConfig) -> None:
        self.actor, self.critic, self.config = actor, critic, config
        self.device = torch.device(config.device)
        self.networks = nn.ModuleDict({"actor": actor, "critic": critic}).to(self.device)
        self.gae = GAE(config.gamma, config.lmbda, critic)
        # Every parameter becomes a view of one vector, so that clipping and Adam take one call.
        self.parameters = list(self.networks.parameters())
        self.vector = nn.utils.parameters_to_vector(self.parameters).detach()
        nn.utils.vector_to_parameters(self.vector, self.parameters)
        # Adam's state. Its functional form spares a step the optimiser class's bookkeeping.
        self.moments = {name: torch.zeros_like(self.vector) for name in ("exp_avg", "exp_avg_sq")}
        self.moments["step"] = self.vector.new_zeros(())

    def explore(self, root: TensorDictBase) -> TensorDictBase:
        """Sample actions. Their log-probabilities cost less later, for the whole rollout."""
        actor = self.actor
        features = actor.encoder([root[key].to(self.device) for key in actor.in_keys])
        for key, distribution in zip(actor.action_keys, actor.distributions(features)):
            root.set(key, distribution.sample())
        return root

    def update(self, rollout: TensorDictBase, learning_rate: float) -> dict[str, float]:
        """Learn from a rollout of ``explore``. If the loss is not finite, learn nothing."""
        actor, config = self.actor, self.config
        earlier = self.state_dict()

        data = self.gae(rollout.exclude("raw").to(self.device))
        observations = [data[key].flatten(0, 1) for key in actor.in_keys]
        actions = [data[key].flatten(0, 1) for key in actor.action_keys]
        advantage, target = data["advantage"].flatten(), data["value_target"].flatten(0, 1)
        with torch.no_grad():
            before = actor.distributions(actor.encoder(observations))
            old_log_prob = joint_log_prob(before, actions)
            entropy = sum(distribution.entropy().mean() for distribution in before)

        reports = []
        for _ in range(config.epochs):
            for rows in torch.randperm(len(advantage)).to(self.device).split(config.minibatch_size):
                features = actor.encoder([x.index_select(0, rows) for x in observations])
                now = actor.distributions(features)
                log_prob = joint_log_prob(now, [x.index_select(0, rows) for x in actions])
                log_ratio = log_prob - old_log_prob.index_select(0, rows)
                gain = standardize_advantage(advantage.index_select(0, rows))
                objective, clipped = clipped_surrogate_loss(log_ratio, gain, config.clip_epsilon)
                value = self.critic.body(features)
                error = value_loss(value, target.index_select(0, rows), distance="l2")
                loss = objective.add(error, alpha=config.critic_coeff)
                if config.entropy_coeff:
                    bonus = sum(distribution.entropy().mean() for distribution in now)
                    loss = loss - config.entropy_coeff * bonus
                self._descend(loss, learning_rate)
                reports.append((objective.detach(), error.detach(), clipped, log_ratio.detach()))

        objectives, errors, clips, log_ratios = zip(*reports)
        losses = {"loss_objective": objectives, "loss_critic": errors, "clip_fraction": clips}
        metrics = {name: float(torch.stack(values).mean()) for name, values in losses.items()}
        if not torch.cat([self.vector, torch.stack([*objectives, *errors])]).isfinite().all():
            self.load_state_dict(earlier)
            raise FloatingPointError(f"The loss turned NaN or infinite: {_cause(data, actor)}.")
        return metrics | {
            "kl": float(estimated_kl(torch.cat(log_ratios))),
            "entropy": float(entropy),
            "explained_variance": float(
                explained_variance(data["state_value"].flatten(0, 1), target)
            ),
        }

    def _descend(self, loss: Tensor, learning_rate: float) -> None:
        parts = torch.autograd.grad(loss, self.parameters)
        gradient = torch.cat([part.reshape(-1) for part in parts])
        excess = torch.linalg.vector_norm(gradient).div_(self.config.max_grad_norm).clamp_min_(1)
        adam(
            params=[self.vector],
            grads=[gradient.div_(excess)],
            exp_avgs=[self.moments["exp_avg"]],
            exp_avg_sqs=[self.moments["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[self.moments["step"]],
            lr=learning_rate,
            **_ADAM,
        )

    def state_dict(self) -> dict[str, Tensor]:
        """Return copies of the networks' and the optimiser's tensors."""
        state = self.networks.state_dict() | {f"optimizer.{n}": t for n, t in self.moments.items()}
        return {name: tensor.clone() for name, tensor in state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.networks.load_state_dict({name: state[name] for name in self.networks.state_dict()})
        for name, tensor in self.moments.items():
            tensor.copy_(state[f"optimizer.{name}"])


def _cause(data: TensorDictBase, actor: Actor) -> str:
    for key in (*actor.in_keys, "reward"):
        if not (
            data["next", key].isfinite().all() and data.get(key, torch.ones(())).isfinite().all()
        ):
            return f"the env or the chain gave NaN or infinity for {key!r}"
    return "the data is finite, so lower the learning rate, or normalise observations and rewards"
