"""An env seen through a chain of transforms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from pipeline.arrays import CPU, Rows, any_true, as_array, as_tensor, true_rows
from pipeline.engine.host import Runner, States, merge_states
from pipeline.engine.host_stage import LEARN, RENDER, First, in_whole_batch
from pipeline.engine.plan import Plan, bind, resolve
from pipeline.envs import report
from pipeline.envs.base import EnvBase, Options
from pipeline.envs.batches.serial import as_env
from pipeline.envs.layout import Layout
from pipeline.errors import EnvStateError, NonFiniteError
from pipeline.keys import DONE, FIRST, FLAGS, NEXT, REWARD, Frame, Key, join
from pipeline.specs import FrameSpecs, TensorSpec
from pipeline.transforms import Compose, Transform
from pipeline.transforms.compose import ChainView, Member, already_owned


class TransformedEnv(EnvBase):
    """``base_env`` seen through a chain, which can be edited at any time.

    Args:
        base_env: An env of this library, which may itself be transformed, or a Gymnasium env.
        transform: A ``Compose``, or one transform or callable to put in a new one.
        keep_raw: Add ``"raw"`` to each transition: the base env's observations and reward with
            the final flags and the policy's action, for storing.

    >>> from pipeline.envs import GymEnv
    >>> from pipeline.transforms import CatFrames
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), CatFrames(N=4, dim=-1))
    >>> env.reset()["observation"].shape
    torch.Size([16])
    >>> env.transform[0] = CatFrames(N=2, dim=-1)
    >>> env.observe()["observation"].shape
    torch.Size([8])
    """

    def __init__(
        self, base_env: Any, transform: Member | None = None, *, keep_raw: bool = False
    ) -> None:
        self._base = as_env(base_env)
        super().__init__(self._base.batch_size, self._base._shared)
        self._keep_raw = keep_raw
        self._plan: Plan | None = None
        self._runner: Any = None
        self._states: States = []
        self._grounds: list[Any] = []
        self._last_step: tuple[Frame, Frame] = ({}, {})
        self._parents: dict[Transform, TransformedEnv] = {}
        self._rows_reset = self._base.can_reset_rows
        self._chain = Compose()
        self.transform = transform
        self._depend_on(self._base)

    @property
    def base_env(self) -> EnvBase:
        return self._base

    @property
    def transform(self) -> Compose:
        """The chain. Edit it like a list, or assign a new one."""
        return self._chain

    @transform.setter
    def transform(self, transform: Member | None) -> None:
        if isinstance(transform, ChainView) and transform._env() in (self, None):
            self._chain[:] = transform
        elif transform is not self._chain:
            if isinstance(transform, ChainView) or (
                isinstance(transform, Transform) and transform._live_owners()
            ):
                raise already_owned(transform)
            members = () if transform is None else (transform,)
            chain = transform if isinstance(transform, Compose) else Compose(*members)
            self._chain._release(self)
            self._chain = chain
        if self not in self._chain._live_owners():
            self._chain._adopt(self)
        self._changed()

    @property
    def keep_raw(self) -> bool:
        return self._keep_raw

    @keep_raw.setter
    def keep_raw(self, keep: bool) -> None:
        self._keep_raw = keep
        self._changed()

    @property
    def can_reset_rows(self) -> bool:
        return self._rows_reset

    @property
    def is_closed(self) -> bool:
        return self._base.is_closed

    def append_transform(self, transform: Member) -> TransformedEnv:
        self._chain.append(transform)
        return self

    def insert_transform(self, index: int, transform: Member) -> TransformedEnv:
        self._chain.insert(index, transform)
        return self

    def edit_transforms(self, fn: Callable[[Compose], object]) -> None:
        """Edit the chains inside the batch that this env wraps; see ``SerialEnv``."""
        if not hasattr(self._base, "edit_transforms"):
            raise TypeError(
                "edit_transforms edits the chains inside a batch of envs, and this env wraps "
                "none. Edit env.transform directly."
            )
        self._base.edit_transforms(fn)

    def empty_cache(self) -> None:
        """Resolve the chain again at its next use. Edits and changed settings do this already."""
        self._changed()

    def profile(self, steps: int = 1000) -> dict[str, float]:
        """Return the mean seconds that a step spends in the base env and in each transform.

        It takes random actions from a reset, and leaves the statistics as they were. The result
        prints as a table.
        """
        return report.profile(self, steps)

    def __repr__(self) -> str:
        return report.describe(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_plan": None, "_runner": None, "_parents": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._chain._adopt(self)
        self._depend_on(self._base)

    def _changed(self) -> None:
        self._parents = {}
        super()._changed()

    def _parent_of(self, transform: Transform) -> TransformedEnv:
        if transform not in self._parents:
            self._parents[transform] = _Parent(self._base, self._chain._before(transform) or [])
        return self._parents[transform]

    def _describe(self) -> Layout:
        base = self._base._layout
        plan = resolve(self._chain, base.specs, commit=False)
        truncator = plan.truncator()
        if truncator is not None and not self.can_reset_rows:
            raise ValueError(f"Cannot resolve the {truncator.name}. {_CANNOT_TRUNCATE}")
        bind(self._chain, plan)
        self._plan = plan
        return self._layout_after(plan.after)

    def _layout_after(self, specs: FrameSpecs) -> Layout:
        base = self._base._layout
        raw = self._raw_specs(specs) if self._keep_raw else base.raw
        device = base.device
        if device is not None or specs[DONE].device != CPU:
            devices = {spec.device for spec in (*specs.values(), *raw.values())}
            device = devices.pop() if len(devices) == 1 else None
        return Layout(specs, self._batch, device, base.fillers, raw)

    def _raw_specs(self, specs: FrameSpecs) -> dict[Key, TensorSpec]:
        base = self._base._layout
        raw = {**base.root_specs, **{key: specs[key] for key in specs.action_keys}}
        return raw | {join(NEXT, key): base.specs[key] for key in base.next_keys}

    def _prepare(self, keep_going: bool) -> Frame:
        base = self._base
        if base._stale:
            base._sync(keep_going)
        assert self._plan is not None
        runner = Runner(self._plan)
        grounds, writers = self._plan.trace(base._writers)
        states, frame = runner.no_states(), self._frame
        if keep_going:
            earlier = {
                own: (inputs, state) for (own, inputs), state in zip(self._grounds, self._states)
            }
            for index, ((own, inputs), stage) in enumerate(zip(grounds, runner.stages)):
                old_inputs, state = earlier.get(own, (None, None))
                if state is not None and old_inputs == inputs:
                    convert = as_array if stage.on_arrays else lambda tensor: tensor
                    states[index] = {
                        name: convert(as_tensor(value)) for name, value in state.items()
                    }
            if self._edited:
                frame, states = self._render_again(runner, states)
        self._runner, self._states, self._grounds, self._writers = runner, states, grounds, writers
        return frame

    def _render_again(self, runner: Runner, states: States) -> tuple[Frame, States]:
        specs, old = runner.plan.after, self._running
        # The last action can be followed through the new chain only if it means the same there.
        same = old is not None and all(
            key in old.specs.action_keys and old.specs[key] == specs[key]
            for key in specs.action_keys
        )
        received = (
            runner.inverse({key: self._frame[key] for key in specs.action_keys})[1] if same else {}
        )
        frame = self._base._frame
        return runner.forward(frame, states, _first_rows(frame), received, RENDER)

    def _step(self, actions: Frame) -> Frame:
        base, runner = self._base, self._runner
        sent, received = runner.inverse(actions) if runner.inverts else (actions, {})
        self._last_step = (base._frame, actions)
        frame = base._advance(sent)
        first = None if self._rows_reset else _first_rows(frame)
        out, self._states = runner.forward(frame, self._states, first, received, LEARN)
        if out[DONE] is not frame[DONE]:
            self._check_ends(frame[DONE], out[DONE])
        return out

    def _check_ends(self, before: np.ndarray, after: np.ndarray) -> None:
        if any_true(before & ~after):
            raise ValueError(
                "A transform cleared the done flags, but the base env's episode has ended."
            )
        if not self._rows_reset and any_true(before != after):
            raise ValueError(f"A transform ended an episode. {_CANNOT_TRUNCATE}")

    def _reset(self, rows: Rows | None, options: Options) -> Frame:
        runner = self._runner
        frame = self._base._restart(rows, options)
        try:
            out, states = runner.forward(frame, runner.no_states(), True, {}, LEARN)
        except NonFiniteError as error:
            raise (error if rows is None else in_whole_batch(error, rows)) from None
        self._states = states if rows is None else merge_states(self._states, rows, states)
        return out

    def _raw(self) -> Frame:
        flags = {(NEXT, flag): self._frame[flag] for flag in FLAGS}
        if not self._keep_raw:
            return self._base._raw() | flags
        layout, (before, actions), after = self._base._layout, self._last_step, self._base._frame
        raw = {**layout.as_root(before), **actions}
        raw.update({join(NEXT, key): after[key] for key in layout.next_keys})
        return raw | flags

    def _raw_observations(self) -> Frame:
        base = self._base
        if not self._keep_raw:
            return base._raw_observations()
        return {key: base._frame[key] for key in base.specs.observation_keys}

    def _inner_envs(self) -> list[EnvBase]:
        return [self._base]

    def _bar_to_evaluation(self) -> str | None:
        assert self._layout and self._plan
        for step in self._plan.steps:
            if REWARD in step.writes:
                return f"the {step.name} can change the reward"
            if step.transform._hooks().learn and not step.transform.frozen:
                return f"the {step.name} is learning"
        return super()._bar_to_evaluation()

    def _check_rows(self, rows: Rows, plain: bool) -> None:
        self._base._check_rows(rows, plain)

    def _seed(self, seed: int) -> None:
        self._base._seed(seed)

    def _reach(self, verb: str, name: str, argument: Any) -> Any:
        return self._base._reach(verb, name, argument)

    def _state_holders(self) -> Iterator[tuple[str, Any]]:
        yield from ((f"base_env.{prefix}", chain) for prefix, chain in self._base._state_holders())
        yield "transform.", self._chain

    def _copies_episodes(self) -> bool:
        return self._base._copies_episodes()

    def _close(self) -> None:
        self._base.close()


class _Parent(TransformedEnv):
    """The base env and the transforms before a given one. It gives specs, and nothing else."""

    def __init__(self, base_env: EnvBase, before: list[Transform]) -> None:
        super().__init__(base_env)
        self._chain = ChainView(*before)

    def _describe(self) -> Layout:
        return self._layout_after(resolve(self._chain, self._base.specs, commit=False).after)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise EnvStateError(
            "A transform's parent is a read-only view that gives specs. Use the env that holds "
            "the transform to reset, step, load or close."
        )

    _check_open = close = load_state_dict = _refuse

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and isinstance(vars(self).get("_chain"), ChainView):
            self._refuse()
        super().__setattr__(name, value)


_CANNOT_TRUNCATE = (
    "It ends episodes, but this vector env cannot reset single rows. Set the time limit with "
    "max_episode_steps when making the env, or use a SerialEnv."
)


def _first_rows(frame: Frame) -> First:
    first = frame[FIRST]
    if not any_true(first):
        return None
    return true_rows(first) if first.ndim > 1 else True
