"""The gradient of PPO's whole loss on one minibatch, as a vector."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.func import functional_call, grad

from pipeline.keys import TIME, Frame, nest
from pipeline.models.actor_critic import Actor, Critic, share_features
from pipeline.objectives import ClipPPOLoss
from pipeline.train.compiled import Compiled
from pipeline.train.defaults import ResolvedConfig

OLD_LOG_PROB = "collected_log_prob"
REPORTED = ("loss_objective", "loss_critic", "clip_fraction", "kl")
Batch = tuple[int, ...]


class OncePerWorld(TensorDictModuleBase):
    """A critic that runs for the first of each ``agents`` rows, as all have the same inputs."""

    def __init__(self, critic: TensorDictModuleBase) -> None:
        super().__init__()
        self.critic, self.agents = critic, 1
        self.in_keys, self.out_keys = critic.in_keys, critic.out_keys

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        if self.agents in (1, len(data)):  # Batch normalisation refuses a single row.
            return self.critic(data)
        values = self.critic(data[:: self.agents])["state_value"]
        return data.set("state_value", values.repeat_interleave(self.agents, 0))


class _TotalLoss(nn.Module):
    """Gives the weighted sum of ``ClipPPOLoss``'s terms, and a report of ``REPORTED``."""

    def __init__(
        self,
        actor: TensorDictModuleBase,
        critic: OncePerWorld,
        config: ResolvedConfig,
        standardise: bool,
    ) -> None:
        super().__init__()
        self.critic_coeff = config.critic_coeff
        self.terms = ClipPPOLoss(
            actor,
            critic,
            clip_epsilon=config.clip_epsilon,
            clip_value=config.clip_value,
            entropy_bonus=bool(config.entropy_coeff),
            entropy_coeff=config.entropy_coeff,
            loss_critic_type="l2",
            normalize_advantage=standardise,
            log_explained_variance=False,
            log_kl=True,
        )
        self.terms.set_keys(sample_log_prob=OLD_LOG_PROB)

    def forward(self, minibatch: Frame, batch: Batch) -> Frame:
        terms: Any = self.terms
        data = nest(minibatch, batch, names=[None, TIME] if len(batch) == 2 else None)
        share_features(terms.actor_network, terms.critic_network.critic, data)
        result = terms(data)
        loss = result["loss_objective"].add(result["loss_critic"], alpha=self.critic_coeff)
        if terms.entropy_bonus:
            loss = loss + result["loss_entropy"]
        return {"loss": loss, "report": torch.stack([result[name].detach() for name in REPORTED])}


class Gradients:
    """Maps a minibatch, of steps or of rows over time, to its ``"gradient"`` and its ``"report"``.

    The gradient is in the order of the actor's parameters and then the critic's. Without
    ``standardise``, the minibatch's advantages are taken as they are.
    """

    def __init__(
        self,
        actor: TensorDictModuleBase,
        critic: OncePerWorld,
        config: ResolvedConfig,
        standardise: bool,
    ) -> None:
        self._module = _TotalLoss(actor, critic, config, standardise)
        self._loss: Callable[[Frame, Batch], Frame] = self._module.forward
        self.of: Callable[[Frame, Batch], Frame] = self._by_autograd
        device = torch.device(config.device)
        if config.compile and type(actor) is Actor and type(critic.critic) is Critic:
            self.of = Compiled(self._in_one_graph, device)
        elif config.compile:  # torch.func refuses some of what users' networks do.
            self._compiled_loss = Compiled(self._loss, device)
            self._loss = self._compiled_unless_moving
        self.follow_networks()

    def follow_networks(self) -> None:
        """Catch up with parameters that have been replaced, frozen or unfrozen."""
        self._all = dict(self._module.named_parameters())
        self._trained = {name: each for name, each in self._all.items() if each.requires_grad}
        # functional_call's own tie_weights leaves its tensors behind in a module that is shared.
        names = {each: name for name, each in self._trained.items()}
        self._names_by_place = {
            place: names[each]
            for prefix, module in self._module.named_modules()
            for place, each in module.named_parameters(prefix, recurse=False)
            if each in names
        }

    def _by_autograd(self, minibatch: Frame, batch: Batch) -> Frame:
        result, trained = self._loss(minibatch, batch), list(self._trained.values())
        parts = torch.autograd.grad(result["loss"], trained, materialize_grads=True)
        return {"gradient": self._joined(parts), "report": result["report"]}

    def _compiled_unless_moving(self, minibatch: Frame, batch: Batch) -> Frame:
        """A compiled graph gives no gradient to a parameter whose ``data`` it has assigned."""
        before = {name: each.detach() for name, each in self._trained.items()}
        result = self._compiled_loss(minibatch, batch)
        if all(each.is_set_to(before[name]) for name, each in self._trained.items()):
            return result
        warnings.warn(
            "The loss runs uncompiled, because a network assigns the data of a parameter. To "
            "compile it, write into the parameter in place.",
            stacklevel=2,
        )
        self._loss = self._module.forward
        return self._loss(minibatch, batch)

    def _in_one_graph(self, minibatch: Frame, batch: Batch) -> Frame:
        """The same in a form that compiles whole, which halves the time of a small minibatch."""

        def loss_and_report(parameters: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            placed = {place: parameters[name] for place, name in self._names_by_place.items()}
            result = functional_call(self._module, placed, (minibatch, batch), tie_weights=False)
            return result["loss"], result["report"]

        trained = {name: each.detach() for name, each in self._trained.items()}
        parts, report = grad(loss_and_report, has_aux=True)(trained)
        return {"gradient": self._joined(parts.values()), "report": report}

    def _joined(self, of_trained: Iterable[Tensor]) -> Tensor:
        found = dict(zip(self._trained, of_trained))
        parts = [found[n] if n in found else torch.zeros_like(x) for n, x in self._all.items()]
        return torch.cat([part.reshape(-1) for part in parts])
