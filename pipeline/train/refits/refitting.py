"""One refit: from the networks on the old chain to networks that do the same on the new one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import nn

from pipeline.arguments import as_number
from pipeline.engine.modes import evaluating, plain_torch, restoring_modes
from pipeline.envs.batches.undo import attributes_of
from pipeline.models.fit import check_same_actions
from pipeline.seeds import keeping_globals
from pipeline.specs import FrameSpecs
from pipeline.train.refits.affine import fit_affine
from pipeline.train.refits.chains import Chains
from pipeline.train.refits.choice import LEAST_STEPS, Choice, Sets
from pipeline.train.refits.effects import shift_of_actions
from pipeline.train.refits.layers import Inputs, Layer, layers_in, recording, replace_data
from pipeline.train.refits.moments import Changes, Columns
from pipeline.train.refits.outputs import (
    Networks,
    actions_of,
    check_outputs,
    draws_of,
    kl_from,
    outputs_of,
)
from pipeline.train.refits.raw_steps import single_steps
from pipeline.train.refits.wiring import Wiring

MAX_KL = 0.05
NOTHING_LOST = 1e-4
_OTHER_EFFECT = (
    "It changes what the policy's actions do in the env, which a refit cannot follow. Noise or lag "
    "that is meant for training belongs in a TrainingOnly."
)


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


class RefitError(ValueError):
    """An edit has been refused and undone."""

    def __str__(self) -> str:
        return f"The edit was refused, and all is as it was before. {self.args[0]}"


def as_max_kl(name: str, value: Any) -> float:
    return value if value == math.inf else as_number(name, value)


@restoring_modes
def carry_over(
    chains: Chains,
    steps: TensorDict,
    networks: Networks,
    limit: tuple[str, float],
    rebuild: Callable[[FrameSpecs], Networks] | None = None,
) -> tuple[Networks, Changes, Refit]:
    """Refit the networks to the edited ``chains``, or put both back as they were and raise.

    Args:
        limit: The name and the value of the greatest KL.
        rebuild: Makes new networks for the specs after the chain. Otherwise these are changed.
    """
    restore = _restorer(networks)
    try:
        with plain_torch(inference=False), keeping_globals(next(networks[0].parameters()).device):
            torch.manual_seed(0)
            networks, changes, refit = _refitted(chains, steps, networks, limit, rebuild)
        if not refit.kl <= limit[1]:
            raise _too_much(f"It loses what the policy needs: {refit}", limit)
    except BaseException as error:
        restore()
        chains.undo()
        if not isinstance(error, (KeyError, RuntimeError, TypeError, ValueError)):
            raise
        raise RefitError(str(error)) from error
    return networks, changes, refit


def _too_much(reason: str, limit: tuple[str, float]) -> ValueError:
    name, value = limit
    return ValueError(f"{reason}, above the limit of {value:g}. To accept that, raise {name}.")


def _refitted(
    chains: Chains,
    steps: TensorDict,
    networks: Networks,
    limit: tuple[str, float],
    rebuild: Callable[[FrameSpecs], Networks] | None,
) -> tuple[Networks, Changes, Refit]:
    if steps.shape[1] < LEAST_STEPS:
        raise ValueError(f"A refit needs at least {LEAST_STEPS} steps of each env.")
    old_plan = chains.plan_of(chains.old, networks)
    check_same_actions(old_plan.after, chains.new_specs())
    chains.warm_statistics(steps)
    bare_plans = chains.plan_of(chains.old), chains.plan_of(chains.new())
    choice = Choice(steps, bare_plans, old_plan, networks)
    wiring, changes = Wiring(*bare_plans), Changes()
    if rebuild is None:
        wiring.separate_encoders(networks, changes)
    old_roots = choice.roots(old_plan)
    shift = shift_of_actions(
        *bare_plans, steps, choice.counted, lambda: actions_of(networks, old_roots)
    )
    if shift > limit[1]:
        raise _too_much(f"{_OTHER_EFFECT} The change is as large as a KL of {shift:.2g}", limit)
    old_data = choice.sets(old_plan, old_roots)
    old_inputs = Sets(*(_inputs(networks, data) for data in old_data))
    old_policy = draws_of(networks, choice.judged(old_roots))
    old_outputs = outputs_of(networks, old_data.held_out)

    if rebuild is None:
        wiring.connect(networks)
    else:
        old_networks, networks = networks, rebuild(bare_plans[1].after)
        shapes = [each.shape for each in nn.ModuleList(networks).parameters()]
        same = _take_over(networks, old_networks, changes)
        old_inputs = Sets(*({same[m]: x for m, x in each.items()} for each in old_inputs))
    new_plan = chains.plan_of(chains.new(), networks)
    new_roots = choice.roots(new_plan)
    new_data = choice.sets(new_plan, new_roots)
    new_inputs = Sets(*(_inputs(networks, *pair) for pair in zip(new_data, old_inputs)))
    unexplained = 0.0
    for module, layer in layers_in(networks).items():
        old, new = ([each.get(module, []) for each in sets] for sets in (old_inputs, new_inputs))
        unexplained = max(unexplained, _refit_layer(layer, Sets(*old), Sets(*new), changes))
    if rebuild and shapes != [each.shape for each in nn.ModuleList(networks).parameters()]:
        raise ValueError("The function for the networks must take their sizes from the specs.")

    if limit[1] < math.inf:
        check_outputs(old_outputs, outputs_of(networks, new_data.held_out), unexplained)
    kl = kl_from(old_policy, networks, choice.judged(new_roots))
    if kl is None or not choice.are_true:  # There is no measure of how much a loss matters.
        kl = (kl or 0.0) if unexplained < NOTHING_LOST else math.inf
    return networks, changes, Refit(unexplained, kl + shift)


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


def _restorer(networks: Networks) -> Callable[[], None]:
    """Return a function that puts the networks back as they are now."""
    modules = [(each, attributes_of(each)) for net in networks for each in net.modules()]
    values = [(each, each.data, each.grad) for net in networks for each in net.parameters()]

    def restore() -> None:
        for module, attributes in modules:
            vars(module).update(attributes)
        for parameter, data, gradient in values:
            replace_data(parameter, data)
            parameter.grad = gradient

    return restore
