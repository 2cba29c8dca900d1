"""What has to hold of an env while another library's learner steps it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pipeline.engine.node import Node
from pipeline.engine.plan import Plan, resolve
from pipeline.envs import EnvBase
from pipeline.envs.backends.source import source_of
from pipeline.envs.base import check_is_env, core_of
from pipeline.envs.core import Prepared
from pipeline.envs.layout import Layout
from pipeline.keys import DONE, Key
from pipeline.specs import TensorSpec
from pipeline.transforms import Compose, RangeNorm, RewardNorm, VecNorm

NORMALISERS = (VecNorm, RewardNorm, RangeNorm)


class Driver:
    """Keeps an env to the specs that a learner was built for, and to steps that it can use.

    Args:
        library: The learner's, for errors.
        check_learner: Raises if what is calling would go wrong with the chain as it is now.

    Attributes:
        layout: The env's at the start.
    """

    def __init__(self, env: EnvBase, library: str, check_learner: Callable[[], None]) -> None:
        check_is_env(env)
        self.env, self.core = env, core_of(env)
        self._library, self._check_learner = library, check_learner
        source_of(self.core).avoid_fillers()
        self.layout = self.core.layout
        self._checked: Prepared | None = None
        if self.layout.resets_by_filler:
            raise ValueError(
                f"This vector env spends a step on each reset, and {library} would learn from "
                'those steps. Make it with vectorization_mode="sync", or in SAME_STEP mode, or use '
                "a SerialEnv."
            )

    def check_step(self) -> None:
        """Raise, before anything moves, if the learner could not use the next step."""
        if self._checked is None or self.core.prepared is not self._checked:
            self.check()
        if self.layout.has_absences:
            done = self.core.current("step").frame[DONE]
            if (done != self.layout.ended(done)).any():
                raise ValueError(
                    f"An agent is absent while its world goes on, and {self._library} would learn "
                    "from the steps that it does not take. Train on this env with the Trainer."
                )

    def check_at_next_step(self) -> None:
        self._checked = None

    def check(self) -> None:
        self._checked, prepared = None, self.core.prepare()
        if prepared.layout is not self.layout:
            self._check_specs(_seen_in(self.layout), _seen_in(prepared.layout))
        self._check_learner()
        self._checked = prepared

    def _check_specs(self, old: dict[Key, TensorSpec], new: dict[Key, TensorSpec]) -> None:
        for key in old | new:
            if old.get(key) != new.get(key):
                raise ValueError(
                    f"An edit has changed {key!r} from {old.get(key, 'absent')} to "
                    f"{new.get(key, 'absent')}, and a learner of {self._library} cannot follow "
                    "that. Undo the edit, or make a new bridge and a new learner."
                )

    def check_not_normalised(self, keys: Iterable[Key], theirs: str) -> None:
        """Raise if the chain normalises one of the entries that ``theirs`` does."""
        makers = makers_in(whole_plan(self.env))
        for key in keys:
            if ours := [each for each in makers.get(key, ()) if isinstance(each, NORMALISERS)]:
                raise ValueError(
                    f"{theirs} would normalise {key!r} again, after the chain's "
                    f"{type(ours[0]).__name__}. Leave out one of the two."
                )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_checked": None}


def _seen_in(layout: Layout) -> dict[Key, TensorSpec]:
    keys = [*layout.specs.observation_keys, *layout.action_keys]
    return {key: layout.specs[key] for key in keys}


def whole_plan(env: EnvBase) -> Plan:
    """Return the plan of frozen copies of all chains in ``env``, those inside a batch included."""
    origin = core_of(env).origin()
    return resolve(Compose(*origin.chains), origin.specs)


def makers_in(plan: Plan) -> dict[Key, list[Node]]:
    """Return for each entry the transforms that have shaped its values."""
    provenance: Any = plan.trace({})[1]
    return {key: [maker for maker, _ in makers] for key, makers in provenance.items()}


def callers(package: str) -> Iterator[tuple[str, Any]]:
    """Yield the module and the ``self`` of each running call in a package, from the inside out.

    No library tells an env what stands around it, so only the stack shows that.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (module := frame.f_globals.get("__name__", "")).partition(".")[0] == package:
            yield module, frame.f_locals.get("self")
