"""Editing a chain and refitting the networks, in a training loop of your own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensordict import TensorDictBase
from torch import nn
from torch.optim import Optimizer

from pipeline.arguments import as_number
from pipeline.envs import TransformedEnv
from pipeline.envs.transformed import layers_of
from pipeline.keys import RAW, time_dim
from pipeline.models import carry_memory
from pipeline.train.ranks import Ranks
from pipeline.train.refits.chains import Chains
from pipeline.train.refits.edit import Edit
from pipeline.train.refits.folding import Refit, fold
from pipeline.train.refits.layers import layers_in
from pipeline.train.refits.raw_steps import raw_steps
from pipeline.train.refits.refusals import RefitError, refusing
from pipeline.train.refits.window import Window
from pipeline.transforms import Compose


def refit(
    env: TransformedEnv,
    edit: Callable[[Compose], object],
    data: TensorDictBase,
    *networks: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] = (),
    max_kl: float = 0.05,
) -> Refit:
    """Call ``edit(env.transform)``, and change the networks in place to suit their new inputs.

    If the old inputs are an affine function of the new, the networks give the same outputs as
    before. Otherwise they get the best fit, and the result says how much was lost, as its
    ``unexplained`` and ``kl``. A default actor also follows actions that are rescaled or reordered.
    Unlike the trainer, it takes no env steps and does not distil.

    Args:
        data: A recent rollout of ``env``, which must have ``keep_raw=True``. The refit is judged on
            it, so it should hold whole episodes.
        networks: The actor, the critic and any others. Each has to begin with linear,
            convolutional or recurrent layers.
        optimizer: One or several, whose state follows.
        max_kl: The largest KL from the old policy to the new one that is accepted. If no network
            gives a distribution, as with Q-networks, there is no KL, and any loss is refused unless
            this is ``math.inf``.

    Raises:
        ValueError: If the edit is refused. The chain and the networks are then as they were.

    >>> from pipeline.envs import GymEnv
    >>> from pipeline.models import make_actor_critic
    >>> from pipeline.transforms import CatFrames
    >>> env = TransformedEnv(GymEnv("Pendulum-v1"), keep_raw=True)
    >>> actor, critic = make_actor_critic(env)
    >>> data = env.rollout(200, actor)
    >>> refit(env, lambda chain: chain.append(CatFrames(4, -1)), data, actor, critic).kl < 1e-9
    True
    >>> env.rollout(5, actor)["observation"].shape
    torch.Size([5, 12])
    """
    optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)
    _check_arguments(env, edit, data, networks)
    max_kl = max_kl if max_kl == math.inf else as_number("max_kl", max_kl)
    layers = layers_of(env)[1]
    # "raw" comes from under the outermost chain that keeps it.
    chains = Chains(env, max(index for index, each in enumerate(layers) if each.keep_raw))
    window = Window(env.batch_size.numel(), Ranks(together=False))
    window.add(raw_steps(data, env.specs))
    earlier = set(nn.ModuleList(networks).parameters())
    try:
        edit(env.transform)
    except BaseException:
        chains.undo()
        raise
    if chains.base_is_edited():
        chains.undo()
        raise RefitError(
            'It changes a chain under the one that keeps "raw", so the raw steps no longer hold. '
            "Edit the chain that it is given."
        )
    with refusing(chains, networks):
        folded = fold(Edit.of(chains, window.steps()), networks)
        folded.check("max_kl", max_kl)
    carry_memory(env, *networks)
    for each in optimizers:
        folded.changes.update(each, _added_parameters(each, networks, earlier))
    return folded.refit


def _added_parameters(
    optimizer: Optimizer, networks: Sequence[nn.Module], earlier: set[nn.Parameter]
) -> list[nn.Parameter]:
    """Return the new parameters, as for an added image, of the networks that it trains."""
    held = {each for group in optimizer.param_groups for each in group["params"]}
    trained = nn.ModuleList(
        each for each in networks if held.issuperset(earlier & {*each.parameters()})
    )
    return [each for each in trained.parameters() if each not in earlier]


def _check_arguments(env: object, edit: object, data: object, networks: Sequence[object]) -> None:
    if not (
        isinstance(env, TransformedEnv) and callable(edit) and isinstance(data, TensorDictBase)
    ):
        raise TypeError(
            "refit takes a TransformedEnv, a function that edits its chain, a rollout, and then "
            "the networks."
        )
    if RAW not in data or not any(layer.keep_raw for layer in layers_of(env)[1]):
        raise ValueError("refit needs raw steps. Set env.keep_raw = True, and collect a rollout.")
    if time_dim(data, "refit") != data.ndim - 1:
        raise ValueError('refit needs a rollout as it was collected, with "time" last.')
    for network in networks or [None]:
        if not (isinstance(network, nn.Module) and layers_in([network])):
            raise TypeError(
                "refit needs networks that have linear, convolutional or recurrent layers, but "
                f"got {network!r:.80}."
            )
        if type(network).__module__.startswith("torch.nn."):
            raise TypeError(
                f"refit calls each network on a TensorDict. Wrap the {type(network).__name__} in "
                "tensordict.nn.TensorDictModule, which shares its parameters."
            )
