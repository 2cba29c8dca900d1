"""The PPO losses: modules that map the keys of a batch onto the functions in ``losses``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor, nn

from pipeline.arguments import as_count, as_number
from pipeline.arrays.values import can_read_freely
from pipeline.engine.modes import make_repeatable
from pipeline.keys import ACTION, TIME, VALID, Key, join, path
from pipeline.objectives import losses, policy
from pipeline.objectives.advantages import standardize_advantage
from pipeline.objectives.entries import check_tensordict, read, read_column, read_valid, with_keys
from pipeline.objectives.networks import check_critic, overwrite_fillers, predict_value, run
from pipeline.objectives.reductions import mean

__all__ = ["ClipPPOLoss", "KLPENPPOLoss", "PPOLoss"]

_ENTROPY_COEFF, _DISTANCE = 0.01, "smooth_l1"
_RUN_GAE = "Run GAE on the rollout first, or pass the name that it has to set_keys."
_KEEP_LOG_PROB = "Build the actor with return_log_prob=True, or call set_keys(sample_log_prob=...)."


@dataclass(frozen=True)
class _PPOKeys:
    advantage: Key = "advantage"
    value_target: Key = "value_target"
    value: Key = "state_value"
    sample_log_prob: Key | list[Key] = "action_log_prob"
    action: Key | list[Key] = ACTION
    valid: Key = VALID


class PPOLoss(nn.Module):
    """The policy-gradient loss with importance weights, and its critic and entropy terms.

    Takes a batch of any shape with the networks' inputs, ``action``, ``action_log_prob``, and
    ``advantage`` and ``value_target`` of shape ``[*batch, 1]``. The batch is not changed.

    Returns a TensorDict of scalars. Add up those named ``loss_*``, which already include their
    coefficients. The rest have no gradient.

    - ``loss_objective`` is ``-mean(ratio * advantage)``, with one ratio for each sample.
    - ``kl_approx`` is ``-mean(log(ratio))``.
    - ``entropy`` is the mean entropy. It and ``loss_entropy`` come with ``entropy_bonus``.
    - ``loss_critic`` is the mean distance to ``value_target``, times ``critic_coeff``. It and
      :func:`explained_variance` come with a critic.
    - ``value_clip_fraction`` is the share of values further than ``clip_value`` from the stored
      ``state_value``. It comes with ``clip_value``.
    - ``kl`` is ``mean(ratio - 1 - log(ratio))``. It comes with ``log_kl``.

    Filler rows, whose ``valid`` is false, change no loss, metric or gradient, even if they hold
    NaN. They are usually dropped before the networks run. In a batch with a ``"time"`` dimension,
    or on a GPU, they are overwritten and masked instead, so that sequences stay whole and the host
    need not wait. A batch of nothing but fillers gives zeros.

    Coefficients are plain attributes, so a schedule assigns them.

    Args:
        actor_network: A probabilistic ``tensordict.nn`` module. Log-probabilities, entropies and
            divergences are summed over its heads and action dimensions. It is put in evaluation
            mode, as in a rollout, because dropout and batch statistics would make the ratios differ
            from 1 before any update.
        critic_network: A ``tensordict.nn`` module that writes ``state_value``, or ``None``.
        entropy_bonus: Whether to compute the entropy terms.
        samples_mc_entropy: Draws that estimate the entropy where it has no closed form.
        entropy_coeff: ``loss_entropy`` is ``-entropy_coeff * entropy``.
        log_explained_variance: Whether to compute ``explained_variance``.
        critic_coeff: The weight of ``loss_critic``.
        loss_critic_type: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        normalize_advantage: Standardise the advantages of each batch.
        clip_value: How far a value may move from the stored ``state_value`` and still lower the
            loss. Adds ``value_clip_fraction`` to the result.
        log_kl: Add ``kl``, an estimate of ``KL(collecting policy || current policy)`` that is
            never negative, and far less noisy than ``kl_approx``.

    >>> from tensordict.nn import ProbabilisticTensorDictModule
    >>> actor = ProbabilisticTensorDictModule(
    ...     "logits", "action", distribution_class=torch.distributions.Categorical,
    ...     return_log_prob=True)
    >>> data = actor(TensorDict(logits=torch.zeros(4, 2), advantage=torch.ones(4, 1), batch_size=4))
    >>> result = PPOLoss(actor)(data)
    >>> result["loss_objective"], result["entropy"]
    (tensor(-1.), tensor(0.6931))
    """

    _objective_metrics: tuple[str, ...] = ()

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase | None = None,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float = _ENTROPY_COEFF,
        log_explained_variance: bool = True,
        critic_coeff: float = 1.0,
        loss_critic_type: str = _DISTANCE,
        normalize_advantage: bool = False,
        clip_value: float | None = None,
        log_kl: bool = False,
    ) -> None:
        super().__init__()
        policy.check_actor(actor_network)
        check_critic("critic_network", critic_network)
        losses.distance_function("loss_critic_type", loss_critic_type)
        self.actor_network: Any = actor_network
        self.critic_network = critic_network
        self.entropy_bonus = entropy_bonus
        self.samples_mc_entropy = as_count("samples_mc_entropy", samples_mc_entropy)
        self.entropy_coeff = as_number("entropy_coeff", entropy_coeff, low=-torch.inf)
        self.log_explained_variance = log_explained_variance
        self.critic_coeff = as_number("critic_coeff", critic_coeff)
        self.loss_critic_type = loss_critic_type
        self.normalize_advantage = normalize_advantage
        self.clip_value = None if clip_value is None else as_number("clip_value", clip_value)
        self.log_kl = log_kl
        self._check_options_apply()
        make_repeatable(actor_network)
        self.tensor_keys = _PPOKeys()
        if actions := getattr(actor_network, "dist_sample_keys", None):
            self.set_keys(action=list(actions))
        if log_probs := getattr(actor_network, "log_prob_keys", None):
            self.set_keys(sample_log_prob=list(log_probs))
        self._actor_log_prob_keys = self.tensor_keys.sample_log_prob

    def _check_options_apply(self) -> None:
        """A weight of 0 asks for no effect, and so is accepted without its term."""
        changed = {}
        if not self.entropy_bonus:
            changed["entropy_bonus=True"] = {
                "entropy_coeff": self.entropy_coeff not in (0, _ENTROPY_COEFF),
                "samples_mc_entropy": self.samples_mc_entropy != 1,
            }
        if self.critic_network is None:
            changed["a critic_network"] = {
                "critic_coeff": self.critic_coeff not in (0, 1),
                "loss_critic_type": self.loss_critic_type != _DISTANCE,
                "clip_value": self.clip_value is not None,
            }
        for needed, options in changed.items():
            if idle := [name for name, is_changed in options.items() if is_changed]:
                raise ValueError(f"{idle[0]} has no effect without {needed}.")

    def set_keys(self, **keys: Key | list[Key]) -> None:
        """Change the keys that are read; ``tensor_keys`` shows the current ones.

        The arguments are ``advantage``, ``value_target``, ``value``, ``valid``, ``action`` and
        ``sample_log_prob``. The last two start as the actor's own keys, and may be lists. The
        parts of a composite action are always read under the names of its heads.
        """
        self.tensor_keys = with_keys(self.tensor_keys, keys, lists=("action", "sample_log_prob"))

    @property
    def out_keys(self) -> list[str]:
        """The keys of the result, with the current settings."""
        keys = ["loss_objective", *self._objective_metrics, "kl_approx"]
        if self.log_kl and "kl" not in keys:
            keys.append("kl")
        if self.entropy_bonus:
            keys += ["loss_entropy", "entropy"]
        if self.critic_network is not None:
            keys.append("loss_critic")
            if self.clip_value is not None:
                keys.append("value_clip_fraction")
            if self.log_explained_variance:
                keys.append("explained_variance")
        return keys

    def forward(self, data: TensorDictBase) -> TensorDict:
        """Return the losses and metrics of a batch, as a TensorDict of scalars."""
        check_tensordict(data, type(self).__name__)
        keys, actor = self.tensor_keys, self.actor_network
        if actor.training:  # As after train().
            make_repeatable(actor)
        advantage = read_column(data, keys.advantage, _RUN_GAE)
        valid = read_valid(data, keys.valid)
        if not advantage.numel():
            raise ValueError(
                f"Expected at least one sample, but the batch has shape {tuple(data.batch_size)}."
            )
        # On the CPU it costs nothing to look at the mask, and so to spare the networks some work.
        if valid is not None and can_read_freely(valid):
            if not valid.any():
                return self._zeros(advantage)
            if valid.all():
                valid = None
            elif TIME not in data.names:
                data, advantage, valid = data[valid.squeeze(-1)], advantage[valid.squeeze(-1)], None
        if valid is not None:
            data = overwrite_fillers(data, valid)
        rows = None if valid is None else valid.squeeze(-1)

        advantage = advantage.detach().squeeze(-1)
        if self.normalize_advantage:
            advantage = standardize_advantage(advantage, valid=rows)
        # The networks write over stored keys, so they get a copy and ``data`` keeps the old ones.
        scratch = data.copy()
        action_key = keys.action[0] if isinstance(keys.action, list) else keys.action
        heads = policy.heads_of(run(actor, actor.get_dist, scratch), action_key)
        log_ratio = policy.log_prob(heads, data) - self._old_log_prob(data, heads)

        result = self._critic_terms(data, scratch, valid)
        if self.entropy_bonus:
            entropies = policy.entropy(heads, data.batch_dims, self.samples_mc_entropy)
            entropy = mean(entropies, rows).to(entropies.dtype)
            result["loss_entropy"] = entropy * -self.entropy_coeff
            result["entropy"] = entropy.detach()
        result["kl_approx"] = -mean(log_ratio.detach(), rows).to(log_ratio.dtype)
        if self.log_kl:
            result["kl"] = losses.estimated_kl(log_ratio.detach(), rows)
        # Last, because it may adapt a coefficient, and a failed call must change nothing.
        result.update(self._objective_terms(log_ratio, advantage, data, heads, rows))
        return TensorDict(result, ())

    def _objective_terms(
        self,
        log_ratio: Tensor,
        advantage: Tensor,
        data: TensorDictBase,
        heads: policy.Heads,
        rows: Tensor | None,
    ) -> dict[str, Tensor]:
        return {"loss_objective": losses.surrogate_loss(log_ratio, advantage, valid=rows)}

    def _critic_terms(
        self, data: TensorDictBase, scratch: TensorDictBase, valid: Tensor | None
    ) -> dict[str, Tensor]:
        critic, keys, distance = self.critic_network, self.tensor_keys, self.loss_critic_type
        if critic is None:
            return {}
        terms = {}
        target = read_column(data, keys.value_target, _RUN_GAE).detach()
        value = predict_value(critic, scratch, keys.value)
        if self.clip_value is None:
            loss = losses.value_loss(value, target, distance=distance, valid=valid)
        else:
            old_value = read_column(data, keys.value, _RUN_GAE).detach()
            loss, terms["value_clip_fraction"] = losses.clipped_value_loss(
                value, target, old_value, self.clip_value, distance=distance, valid=valid
            )
        terms["loss_critic"] = loss if self.critic_coeff == 1 else loss * self.critic_coeff
        if self.log_explained_variance:
            terms["explained_variance"] = losses.explained_variance(value, target, valid=valid)
        return terms

    def _old_log_prob(self, data: TensorDictBase, heads: policy.Heads) -> Tensor:
        given = self.tensor_keys.sample_log_prob
        keys = given if isinstance(given, list) else [given]
        if len(keys) != len(heads) and given == self._actor_log_prob_keys:
            # An actor that declares only the branch "action" still writes one entry per head.
            per_head = [join(*path(key)[:-1], f"{path(key)[-1]}_log_prob") for key in heads]
            if all(key in data for key in per_head):
                keys = per_head
        terms = [read(data, key, _KEEP_LOG_PROB).detach() for key in keys]
        return policy.joint(terms, data.batch_dims)

    def _zeros(self, like: Tensor) -> TensorDict:
        """The result for nothing but filler rows: ``backward`` works and reaches no parameter."""
        zeros = {key: like.new_zeros(()).requires_grad_("loss_" in key) for key in self.out_keys}
        return TensorDict(zeros, ())


class ClipPPOLoss(PPOLoss):
    """PPO with a clipped probability ratio (Schulman et al., 2017).

    Has the keys and options of :class:`PPOLoss`, and also returns ``clip_fraction``, the share of
    ratios outside ``1 ± clip_epsilon``.

    Args:
        clip_epsilon: A ratio gains nothing by leaving ``1 ± clip_epsilon``.
        clip_value: As in :class:`PPOLoss`; ``True`` takes the value of ``clip_epsilon``.

    >>> from tensordict.nn import ProbabilisticTensorDictModule
    >>> actor = ProbabilisticTensorDictModule(
    ...     "logits", "action", distribution_class=torch.distributions.Categorical,
    ...     return_log_prob=True)
    >>> data = actor(TensorDict(logits=torch.zeros(4, 2), advantage=torch.ones(4, 1), batch_size=4))
    >>> data["action_log_prob"] -= 1.0
    >>> result = ClipPPOLoss(actor, clip_epsilon=0.2)(data)
    >>> result["loss_objective"], result["clip_fraction"]
    (tensor(-1.2000), tensor(1.))
    """

    _objective_metrics = ("clip_fraction",)

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase | None = None,
        *,
        clip_epsilon: float = 0.2,
        clip_value: bool | float | None = None,
        **options: Any,
    ) -> None:
        clip_epsilon = as_number("clip_epsilon", clip_epsilon)
        if isinstance(clip_value, bool):
            clip_value = clip_epsilon if clip_value else None
        super().__init__(actor_network, critic_network, clip_value=clip_value, **options)
        self.clip_epsilon = clip_epsilon

    def _objective_terms(
        self,
        log_ratio: Tensor,
        advantage: Tensor,
        data: TensorDictBase,
        heads: policy.Heads,
        rows: Tensor | None,
    ) -> dict[str, Tensor]:
        loss, fraction = losses.clipped_surrogate_loss(
            log_ratio, advantage, self.clip_epsilon, valid=rows
        )
        return {"loss_objective": loss, "clip_fraction": fraction}


class KLPENPPOLoss(PPOLoss):
    """PPO with an adaptive penalty, ``beta * KL(collecting policy || current policy)``.

    Has the keys and options of :class:`PPOLoss`. It also reads the distribution's parameters as
    the actor stored them (``logits``, or ``loc`` and ``scale``), and returns the mean ``kl``.
    ``loss_objective`` includes ``beta * kl``. For an actor without a
    ``ProbabilisticTensorDictModule``, ``kl`` is estimated as ``mean(ratio - 1 - log(ratio))``.
    Each call then adapts ``beta``, a buffer, which stays within a factor of a million of its
    first value.

    Args:
        dtarg: The divergence to aim for.
        beta: The first weight of the penalty.
        increment: Multiplies ``beta`` when ``kl > 1.5 * dtarg``.
        decrement: Multiplies ``beta`` when ``kl < dtarg / 1.5``.
        samples_mc_kl: Draws that estimate the divergence where it has no closed form.

    >>> from tensordict.nn import ProbabilisticTensorDictModule
    >>> actor = ProbabilisticTensorDictModule(
    ...     "logits", "action", distribution_class=torch.distributions.Categorical,
    ...     return_log_prob=True)
    >>> data = actor(TensorDict(logits=torch.zeros(4, 2), advantage=torch.ones(4, 1), batch_size=4))
    >>> loss = KLPENPPOLoss(actor)
    >>> loss(data)["kl"], loss.beta
    (tensor(0.), tensor(0.5000))
    """

    _objective_metrics = ("kl",)
    beta: Tensor

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase | None = None,
        *,
        dtarg: float = 0.01,
        beta: float = 1.0,
        increment: float = 2.0,
        decrement: float = 0.5,
        samples_mc_kl: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, critic_network, **options)
        self.dtarg = as_number("dtarg", dtarg)
        self.increment = as_number("increment", increment, low=1)
        self.decrement = as_number("decrement", decrement, high=1)
        self.samples_mc_kl = as_count("samples_mc_kl", samples_mc_kl)
        has_parameters = any(isinstance(m, ProbabilisticTensorDictModule) for m in self.modules())
        if self.samples_mc_kl != 1 and not has_parameters:
            raise ValueError(
                "samples_mc_kl has no effect without a ProbabilisticTensorDictModule in the actor, "
                "whose divergence is estimated from the ratios."
            )
        self._first_beta = as_number("beta", beta)
        self.register_buffer("beta", torch.tensor(self._first_beta))

    def reset(self) -> None:
        """Put ``beta`` back to its first value."""
        self.beta = torch.full_like(self.beta, self._first_beta)

    def _objective_terms(
        self,
        log_ratio: Tensor,
        advantage: Tensor,
        data: TensorDictBase,
        heads: policy.Heads,
        rows: Tensor | None,
    ) -> dict[str, Tensor]:
        old = policy.stored_heads(self.actor_network, data)
        if old:
            divergences = policy.divergence(old, heads, data.batch_dims, self.samples_mc_kl)
            kl = mean(divergences, rows).to(divergences.dtype)
        else:
            kl = losses.estimated_kl(log_ratio, rows)
        loss = losses.surrogate_loss(log_ratio, advantage, valid=rows) + self.beta.to(kl) * kl
        if not kl.is_meta:
            self.beta = self._adapted(self.beta.to(kl.device), kl.detach(), rows)
        return {"loss_objective": loss, "kl": kl.detach()}

    def _adapted(self, beta: Tensor, kl: Tensor, rows: Tensor | None) -> Tensor:
        too_high, too_low = kl > self.dtarg * 1.5, kl < self.dtarg / 1.5
        changed = torch.where(too_high, beta * self.increment, beta * self.decrement)
        # Unbounded, 150 quiet minibatches would halve a float32 to 0, which never doubles back.
        changed = changed.clamp(self._first_beta * 1e-6, self._first_beta * 1e6)
        is_off = too_high | too_low
        return torch.where(is_off if rows is None else is_off & rows.any(), changed, beta)
