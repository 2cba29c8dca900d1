"""Putting the chains and the networks back if a refit fails."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pipeline.envs.batches.undo import attributes_of
from pipeline.train.refits.chains import Chains
from pipeline.train.refits.layers import replace_data
from pipeline.train.refits.outputs import Networks

FAILURES = (FloatingPointError, KeyError, RuntimeError, TypeError, ValueError)


class RefitError(ValueError):
    """An edit has been refused and undone."""

    def __str__(self) -> str:
        return f"The edit was refused, and all is as it was before. {self.args[0]}"


@contextlib.contextmanager
def refusing(chains: Chains, networks: Networks) -> Iterator[None]:
    """Undo the edit if the block raises, and turn a failure into a ``RefitError``."""
    try:
        with restoring(networks):
            yield
    except BaseException as error:
        chains.undo()
        if isinstance(error, FAILURES):
            raise RefitError(str(error)) from error
        raise


@contextlib.contextmanager
def restoring(networks: Networks) -> Iterator[None]:
    """Put the networks back if the block raises. It may replace their data, but not write it."""
    modules = [(each, attributes_of(each)) for net in networks for each in net.modules()]
    values = [(each, each.data, each.grad) for net in networks for each in net.parameters()]
    try:
        yield
    except BaseException:
        for module, attributes in modules:
            vars(module).update(attributes)
        for parameter, data, gradient in values:
            replace_data(parameter, data)
            parameter.grad = gradient
        raise
