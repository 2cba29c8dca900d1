"""Folding an edit into networks, so that they do behind the new chain what they did before."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import nn

from pipeline.engine.modes import evaluating, plain_torch, restoring_modes
from pipeline.engine.recorded.routes import random_actions
from pipeline.keys import Frame
from pipeline.models.actor_critic import Actor
from pipeline.models.fit import have_same_actions
from pipeline.seeds import keeping_globals
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.train.refits.affine import fit_affine
from pipeline.train.refits.choice import Choice, Sets
from pipeline.train.refits.edit import Edit
from pipeline.train.refits.effects import shift_of_actions
from pipeline.train.refits.heads import Exact, fold_heads
from pipeline.train.refits.layers import Inputs, Layer, layers_in, recording, replace_data
from pipeline.train.refits.moments import Changes, Columns
from pipeline.train.refits.outputs import (
    Networks,
    actions_of,
    check_drifts,
    draws_of,
    drifts,
    kl_from,
    outputs_of,
)
from pipeline.train.refits.raw_steps import single_steps
from pipeline.train.refits.wiring import Wiring, with_actions_of

NOTHING_LOST = 1e-4
_MOST_ACTIONS = 4096
Rebuild = Callable[[FrameSpecs], Networks]


class Refit(NamedTuple):
    """What a refit lost, measured on the latest whole episodes of all envs.

    Attributes:
        unexplained: The share of the variance that the new inputs miss, for the worst old input.
        kl: The mean KL divergence from the old policy to the new one, with any change in what its
            actions do.
    """

    unexplained: float
    kl: float

    def __str__(self) -> str:
        return f"{self.unexplained:.1%} of an input is unexplained, and the KL is {self.kl:.2g}"


class Fold(NamedTuple):
    """Networks for the new chain.

    Attributes:
        shift: The part of the KL that comes from what actions do. It is infinite if the networks
            have yet to learn to write them.
        drifts: How far the outputs of those without a distribution have moved.
    """

    networks: Networks
    changes: Changes
    refit: Refit
    shift: float
    drifts: dict[str, float]

    @classmethod
    def afresh(cls, networks: Networks) -> Fold:
        """Stands for a fold that cannot be made."""
        return cls(networks, Changes(), Refit(1.0, math.inf), math.inf, {})

    @property
    def error(self) -> float:
        """The greatest change of what a network gives."""
        return max([self.refit.kl, *self.drifts.values()])

    @property
    def loses(self) -> bool:
        return not (self.refit.unexplained <= NOTHING_LOST and self.error <= NOTHING_LOST)

    def check(self, name: str, max_kl: float) -> None:
        """Raise if it loses more than the option ``name`` allows."""
        if math.isnan(self.error):
            raise ValueError("The new chain gives the networks NaN or infinity.")
        if max_kl == math.inf:
            return
        check_drifts(self.drifts, self.refit.unexplained)
        if self.shift > max_kl:
            reason = f"It changes what the policy's actions do, by a KL of {self.shift:.2g}"
        elif not self.refit.kl <= max_kl:
            reason = f"It loses what the policy needs: {self.refit}"
        else:
            return
        raise ValueError(f"{reason}, above the limit of {max_kl:g}. To accept that, raise {name}.")


@restoring_modes
def fold(edit: Edit, networks: Networks, rebuild: Rebuild | None = None) -> Fold:
    """Fold the change of the inputs into the first layers, and that of the actions into the last.

    Args:
        rebuild: Makes new networks for the specs after the chain. Otherwise these are changed.
    """
    with plain_torch(inference=False), keeping_globals(next(networks[0].parameters()).device):
        torch.manual_seed(0)
        return _folded(edit, networks, rebuild)


def _folded(edit: Edit, networks: Networks, rebuild: Rebuild | None) -> Fold:
    chains, (old, new) = edit.chains, edit.plans
    old_plan = chains.plan_of(chains.old, networks)
    choice, wiring, changes = Choice(edit, old_plan, networks), Wiring(old, new), Changes()
    if rebuild is None:
        wiring.separate_encoders(networks, changes)
    old_roots, old_data = choice.old(old_plan)
    old_inputs = Sets(*(_inputs(networks, data) for data in old_data))
    old_policy = draws_of(networks, choice.judged(old_roots))
    old_outputs = outputs_of(networks, old_data.held_out)
    taken = {key: edit.old_steps[key] for key in chosen_actions(old.after)}
    draws = [taken | actions_of(networks, old_roots) for _ in range(2)]

    if rebuild is None:
        wiring.connect(networks)
    else:
        old_networks, networks = networks, rebuild(with_actions_of(old.after, new.after))
        shapes = [each.shape for each in nn.ModuleList(networks).parameters()]
        same = _take_over(networks, old_networks, changes)
        old_inputs = Sets(*({same[m]: x for m, x in each.items()} for each in old_inputs))
    new_roots, new_data = choice.new(chains.plan_of(chains.new(), networks))
    new_inputs = Sets(*(_inputs(networks, *pair) for pair in zip(new_data, old_inputs)))
    unexplained = 0.0
    for module, layer in layers_in(networks).items():
        before, after = (Sets(*(x.get(module, []) for x in s)) for s in (old_inputs, new_inputs))
        unexplained = max(unexplained, _refit_layer(layer, before, after, changes))
    if rebuild and shapes != [each.shape for each in nn.ModuleList(networks).parameters()]:
        raise ValueError("The function for the networks must take their sizes from the specs.")

    moved = drifts(old_outputs, outputs_of(networks, new_data.held_out))
    kl = kl_from(old_policy, networks, choice.judged(new_roots))
    if kl is None or not choice.are_true:  # There is no measure of how much a loss matters.
        kl = (kl or 0.0) if unexplained < NOTHING_LOST else math.inf

    networks, exact = _with_new_actions(edit, networks, rebuild, changes)
    shift = math.inf
    if exact is not None:
        shift = shift_of_actions(edit.plans, edit.old_steps, choice.counted, draws, exact)
    return Fold(networks, changes, Refit(unexplained, kl + shift), shift, moved)


def _with_new_actions(
    edit: Edit, networks: Networks, rebuild: Rebuild | None, changes: Changes
) -> tuple[Networks, Exact | None]:
    """Return networks that write the new actions, and how those follow from the old, if they do."""
    old, new = (plan.after for plan in edit.plans)
    are_alike = have_same_actions(old, new)
    exact: Exact | None = dict if are_alike else None
    if are_alike and edit.translation.is_plain:
        return networks, exact
    if rebuild is not None and not are_alike:
        return _with_what_fits(rebuild(new), networks, changes), None
    actors = [each for each in networks if hasattr(each, "get_dist")]
    if rebuild is None and len(actors) == 1 and type(actor := actors[0]) is Actor:
        return networks, fold_heads(actor, new, *_same_actions(edit))
    if not are_alike:
        raise ValueError("Only one default actor can follow a change of the actions' specs.")
    return networks, exact


def _same_actions(edit: Edit) -> tuple[Frame, Frame]:
    """Return rows of random actions for the old chain, and those that do the same in the new."""
    steps = edit.old_steps
    old = random_actions(edit.plans[0].after, steps.shape)
    new = edit.translation.in_states_of(steps, edit.new_steps)(old)
    known = edit.translation.known(steps)[..., 0].cpu()
    old, new = (
        {key: x.cpu()[known][:_MOST_ACTIONS] for key, x in each.items()} for each in (old, new)
    )
    return old, new


def _with_what_fits(new: Networks, old: Networks, changes: Changes) -> Networks:
    """Give new networks those parameters of the old that have their names and shapes."""
    earlier = dict(nn.ModuleList(old).named_parameters())
    for name, parameter in nn.ModuleList(new).named_parameters():
        if name in earlier and (other := earlier[name]).shape == parameter.shape:
            parameter.requires_grad_(other.requires_grad).copy_(other)
            changes.origins[parameter] = changes.origins[other]
            if other in changes.columns:
                changes.columns[parameter] = changes.columns[other]
    return new


def _inputs(networks: Networks, data: TensorDict | None, instead: Inputs | None = None) -> Inputs:
    """Run the networks on single steps, and return what their layers got."""
    if data is None or instead == {}:
        return {}
    steps = single_steps(data)
    with evaluating(networks), recording(layers_in(networks), instead) as inputs:
        for network in networks:
            getattr(network, "get_dist", network)(steps.copy())
    return dict(inputs)


def _refit_layer(layer: Layer, old: Sets, new: Sets, changes: Changes) -> float:
    """Fold in the map between a layer's inputs, if they differ. Return the unexplained share."""
    if not (old.fitted and new.fitted):
        return 0.0
    if not (old.made_up and new.made_up):
        old, new = old._replace(made_up=old.fitted), new._replace(made_up=new.fitted)
    if all(len(x) == len(y) and all(map(torch.equal, x, y)) for x, y in zip(old, new)):
        return 0.0
    samples = Sets(*map(layer.samples, old, new))
    affine = fit_affine(samples.fitted, samples.made_up)
    layer.fold(affine)
    changes.columns[layer.weight] = Columns.of(affine, samples.fitted)
    variances = torch.cat([samples.fitted.old, samples.held_out.old]).var(0)
    return affine.unexplained(samples.held_out, variances)


def _take_over(new: Networks, old: Networks, changes: Changes) -> dict[nn.Module, nn.Module]:
    """Give new networks the old ones' tensors, of whatever shape. Return modules by the old."""
    trees = nn.ModuleList(new), nn.ModuleList(old)
    parameters, earlier = (dict(tree.named_parameters()) for tree in trees)
    if parameters.keys() != earlier.keys():
        odd = sorted(parameters.keys() ^ earlier.keys())
        raise ValueError(f"The function for the networks now makes other layers, as in {odd[0]}.")
    for name, parameter in parameters.items():
        replace_data(parameter, earlier[name].detach().clone())
        parameter.requires_grad_(earlier[name].requires_grad)
        changes.origins[parameter] = earlier[name]
    buffers = dict(trees[1].named_buffers())
    for name, buffer in trees[0].named_buffers():
        if name in buffers and buffers[name].shape == buffer.shape:
            buffer.copy_(buffers[name])
    for layer in layers_in(new).values():
        layer.note_width()
    layers = layers_in(old)
    return {m: trees[0].get_submodule(name) for name, m in trees[1].named_modules() if m in layers}
