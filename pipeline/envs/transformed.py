"""An env seen through a chain of transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from pipeline.arguments import as_count
from pipeline.engine.plan import Step, resolve
from pipeline.envs.base import EnvBase
from pipeline.envs.batches.serial import as_env
from pipeline.envs.chain_core import ChainCore, PreparedChain
from pipeline.envs.inspection import report
from pipeline.envs.inspection.summary import Summary, summarize
from pipeline.envs.policies import Policy
from pipeline.errors import EnvStateError
from pipeline.interrupts import uninterrupted
from pipeline.transforms import Compose, Transform
from pipeline.transforms.compose import ChainView, Member


class TransformedEnv(EnvBase):
    """``base_env`` seen through a chain, which can be edited at any time.

    Args:
        base_env: An env of this library, which may itself be transformed, or a Gymnasium env.
        transform: A ``Compose``, or one transform or callable to put in a new one.
        keep_raw: Add ``"raw"`` to each transition: the base env's observations and reward with
            the final flags, the policy's action and the step's index in its episode, for storing.

    >>> from pipeline.envs import GymEnv
    >>> from pipeline.transforms import CatFrames
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), CatFrames(N=4, dim=-1))
    >>> env.reset()["observation"].shape
    torch.Size([16])
    >>> env.transform[0] = CatFrames(N=2, dim=-1)
    >>> env.observe()["observation"].shape
    torch.Size([8])
    """

    _core: ChainCore

    def __init__(
        self, base_env: object, transform: Member | None = None, *, keep_raw: bool = False
    ) -> None:
        core = ChainCore(as_env(base_env), keep_raw, _Parent)
        super().__init__(core)
        self.transform = transform

    @property
    def base_env(self) -> EnvBase:
        """The env inside the chain, as it was passed."""
        return self._core.base_env

    @property
    def transform(self) -> Compose:
        """The chain. Edit it like a list, or assign a new one."""
        return self._core.chain

    @transform.setter
    def transform(self, transform: Member | None) -> None:
        self._core.set_chain(transform)

    @property
    def keep_raw(self) -> bool:
        """Whether transitions hold the base env's step under ``"raw"``."""
        return self._core.keep_raw

    @keep_raw.setter
    @uninterrupted
    def keep_raw(self, keep: bool) -> None:
        self._core.keep_raw = keep
        self._core.note_edit()

    def append_transform(self, transform: Member) -> TransformedEnv:
        """Add a transform at the end of the chain, and return this env."""
        self.transform.append(transform)
        return self

    def insert_transform(self, index: int, transform: Member) -> TransformedEnv:
        """Add a transform before this position of the chain, and return this env."""
        self.transform.insert(index, transform)
        return self

    def edit_transforms(self, fn: Callable[[Compose], object]) -> None:
        """Edit the chains inside the batch that this env wraps; see ``SerialEnv``."""
        if not hasattr(self.base_env, "edit_transforms"):
            raise TypeError(
                "edit_transforms edits the chains inside a batch of envs, and this env wraps "
                "none. Edit env.transform directly."
            )
        self.base_env.edit_transforms(fn)

    def empty_cache(self) -> None:
        """Resolve the chain again at its next use. Edits and changed settings do this already."""
        self._core.note_edit()

    def profile(self, steps: int = 1000) -> dict[str, float]:
        """Return the mean seconds that a step spends in the base env and in each transform.

        It takes random actions from a reset, and leaves the statistics as they were. The result
        prints as a table.
        """
        return report.profile(self, self._core, steps)

    def summarize(self, steps: int = 1000, policy: Policy | None = None) -> Summary:
        """Return figures of the values at each stage, and a sentence for each likely mistake.

        It runs copies of the transforms from a reset, so the statistics stay as they were. The
        result prints as a table, and has ``findings`` and ``plot(file)``. Afterwards the env
        needs a reset.

        The columns ``min``, ``max``, ``mean`` and ``std`` are taken over all finite values of an
        entry. ``at limit`` is the share of values at or beyond a bound of the spec or a clip.
        ``constant`` counts the elements that never changed, and ``not finite`` those that were NaN
        or infinite at some time. An action is shown as the stage receives it. The plot has a
        histogram for each row and the last frames of each image, and needs the ``plot`` extra.

        The findings point out:

        - inputs above 100 or with almost no variance, and constant elements;
        - NaN, infinity, and values outside the env's own bounds;
        - actions that are mostly clipped, and observations or rewards that are often clipped;
        - images that are not scaled, or scaled twice;
        - rewards that are large, or always zero.

        Args:
            policy: As for ``rollout``; by default the actions are random.

        >>> from pipeline.envs import GymEnv
        >>> summary = TransformedEnv(GymEnv("Pendulum-v1")).summarize(50)
        >>> summary["base env"]["reward"].max <= 0
        True
        """
        bare, layers = layers_of(self)
        named = report.steps_by_name([chain_core_of(layer) for layer in layers])

        def around(base: EnvBase, members: list[Transform]) -> EnvBase:
            return TransformedEnv(base, Compose(*members))

        return summarize(bare, named, around, as_count("steps", steps), policy)

    def __repr__(self) -> str:
        return report.describe(self._core)


def chain_core_of(env: TransformedEnv) -> ChainCore:
    return env._core


def layers_of(env: EnvBase) -> tuple[EnvBase, list[TransformedEnv]]:
    """Return what lies under the chains around ``env``, and their envs from the inside out."""
    layers: list[TransformedEnv] = []
    while isinstance(env, TransformedEnv):
        layers.insert(0, env)
        env = env.base_env
    return env, layers


def steps_around(env: EnvBase) -> list[Step]:
    """Return the steps of the chains around ``env``, from the inside out."""
    return [step for layer in layers_of(env)[1] for step in layer._core.prepare().plan.steps]


class _Parent(TransformedEnv):
    """The base env and the transforms before a given one. It gives specs, and nothing else."""

    def __init__(self, base_env: EnvBase, before: list[Transform]) -> None:
        core = _ParentCore(base_env, False, _Parent)
        core.chain = ChainView(*before)
        EnvBase.__init__(self, core)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            _refuse()
        super().__setattr__(name, value)


class _ParentCore(ChainCore):
    def describe(self) -> PreparedChain:
        # The transforms stay bound to the env that holds them.
        plan = resolve(self.chain, self.base_specs())
        layout = self.layout_after(plan.after)
        return PreparedChain(layout, plan, self.base.prepare(), self.generators)

    def check_open(self) -> NoReturn:
        _refuse()

    def close(self) -> NoReturn:
        _refuse()

    def split_state(self, state: object) -> NoReturn:
        _refuse()


def _refuse() -> NoReturn:
    raise EnvStateError(
        "A transform's parent is a read-only view that gives specs. Use the env that holds the "
        "transform to reset, step, load or close."
    )
