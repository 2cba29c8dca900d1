"""One turn of distilling, from the teacher's first steps to the choice of what is kept."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from pipeline.engine.modes import plain_torch, restoring_modes
from pipeline.engine.recorded.batches import Batches
from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.policies import Policy
from pipeline.envs.transformed import chain_core_of, layers_of
from pipeline.train.distilling.cloning import clone
from pipeline.train.distilling.demonstrations import Demonstrations
from pipeline.train.distilling.playing import Budget, Judge, Player, Watch
from pipeline.train.distilling.rounds import distil
from pipeline.train.distilling.teachers import (
    OtherRun,
    Source,
    Teacher,
    function_as_teacher,
    is_pair,
    is_run,
)
from pipeline.train.networks import MakeNetworks, act, acting_on, device_of
from pipeline.train.ppo import PPO
from pipeline.train.refits.chains import Chains
from pipeline.train.refits.edit import LEAST_STEPS, Edit
from pipeline.train.refits.inner_chains import Row, are_alike, empty_chains_in
from pipeline.train.refits.outputs import Networks
from pipeline.train.refits.raw_steps import raw_steps, sample_size
from pipeline.train.refits.window import Window
from pipeline.train.spare_envs import SpareEnvs
from pipeline.transforms import Compose

_USUAL_BUDGET, _BUDGET_FOR_AN_ENV = 50_000, 1000
_LEAST_BUDGET, _BUDGET_FOR_A_STEP = 2000, 4
_LEAST_JUDGED, _MOST_JUDGED, _BUDGET_FOR_A_JUDGED = 4, 64, 12_500


class Returns(NamedTuple):
    """Means over whole episodes. One is None if it has not been measured."""

    teacher: float | None = None
    fold: float | None = None
    student: float | None = None

    @property
    def keeps_fold(self) -> bool:
        return self.fold is not None and (self.student is None or self.fold > self.student)

    @property
    def kept(self) -> float | None:
        return self.fold if self.keeps_fold else self.student


class Distiller:
    """The student learns in the run's own envs, and returns are measured in a few spare ones.

    Args:
        ppo: The run's, for its options and its ranks.
        is_own_teacher: Whether all that is taught was learned in this run, which may be short.
    """

    def __init__(
        self, chains: Chains, spare: SpareEnvs, ppo: PPO, watch: Watch, is_own_teacher: bool
    ) -> None:
        self._chains, self._spare, self._config = chains, spare, ppo.config
        total = ppo.config.refit_steps
        if total is None:
            total = max(_USUAL_BUDGET, _BUDGET_FOR_AN_ENV * ppo.config.envs * ppo.ranks.size)
            if is_own_teacher:
                total = min(total, max(_BUDGET_FOR_A_STEP * ppo.config.steps, _LEAST_BUDGET))
        self.budget = Budget(total, ppo.ranks, watch)
        self.bare: EnvBase = spare.trained
        self.inner_row: Row | None = None
        self.has_distilled = False

    def reach_inside(self, advice: str) -> None:
        """Take the chains inside the batch as a part of the whole, on envs that lack them."""
        old, new = self._chains.inner.old, self._chains.inner.new()
        if not new or self.budget.ranks.any(not (are_alike(old) and are_alike(new))):
            raise ValueError(
                "The envs of the batch have different chains or statistics, so no one policy "
                f"suits them all. Put that chain around the batch{advice}."
            )
        self.inner_row = new[0]
        self.bare = self._spare_envs(self._config.envs)
        self._chains.reach_inside(new[0], chain_core_of(TransformedEnv(self.bare)).base_specs())

    def _spare_envs(self, n: int) -> EnvBase:
        envs = self._spare.like_trained(n)
        return envs if self.inner_row is None else empty_chains_in(envs)

    def new_window(self) -> Window:
        return Window(self.bare.batch_size.numel(), self.budget.ranks)

    def fill(
        self,
        window: Window,
        chain: Compose,
        networks: Sequence[nn.Module],
        policy_for: Callable[[EnvBase], Policy],
        most_steps: float = math.inf,
    ) -> None:
        """Add whole episodes of a policy behind ``chain``."""
        player, budget = Player(self.bare, chain, networks, self.budget), self.budget
        quarter = (budget.total or math.inf) / 4 / budget.ranks.size
        enough = min(sample_size(self.bare.specs), quarter)
        length = max(int(enough) // self.bare.batch_size.numel(), 2 * LEAST_STEPS)
        while True:
            window.add(raw_steps(player.play(length, policy_for(player.env)), player.env.specs))
            if window.is_complete or budget.spent >= most_steps:
                return

    @restoring_modes
    def teach(
        self,
        teacher: Teacher,
        edit: Edit,
        networks: Networks,
        is_fold: bool,
        is_close: bool = False,
    ) -> Returns:
        """Distil ``teacher`` into the networks, unless they do better as they are.

        Args:
            is_fold: Whether they are a policy already, and so may be kept.
            is_close: Whether that is so near the teacher that it only has to be measured.
        """
        budget, (actor, critic), new = self.budget, networks, self._chains.new()
        judged = min(max(budget.total // _BUDGET_FOR_A_JUDGED, _LEAST_JUDGED), _MOST_JUDGED)
        with plain_torch(inference=False):
            judge = Judge(self._spare_envs(min(self._config.envs, judged)), budget)
            returns = Returns(judge.mean_return(teacher.chain, teacher.policy))
            for_student = judge.cost
            if is_fold:
                returns = returns._replace(fold=judge.mean_return(new, actor))
            if is_close:
                return returns
            # A critic of its own has only gained.
            is_shared = not {*actor.parameters()}.isdisjoint(critic.parameters())
            kept = nn.ModuleList(networks if is_shared else [actor])
            as_folded = {name: x.clone() for name, x in kept.state_dict().items()}
            left = budget.total - budget.spent - max(for_student, judge.cost)
            steps = max(left, budget.total // 3)
            distil(teacher, edit, networks, self.bare, self._config, budget, steps)
            self.has_distilled = True
            returns = returns._replace(student=judge.mean_return(new, actor))
            if returns.keeps_fold:
                kept.load_state_dict(as_folded)
        return returns

    def finish(self, env: TransformedEnv) -> None:
        """Give the live chains what their stand-ins have learned."""
        if self.inner_row is not None:
            self._chains.inner.load(self.inner_row)
        self.budget.ranks.note_equal_statistics(layer.transform for layer in layers_of(env)[1])


def clone_from(
    data: Batches, env: TransformedEnv, spare: SpareEnvs, ppo: PPO, watch: Watch
) -> dict[str, float | None]:
    """Fit a run's chains and its new actor to a dataset, and return the metrics."""
    chains = Chains(env)
    distiller = Distiller(chains, spare, ppo, watch, is_own_teacher=False)
    if chains.inner.old:  # The data is from under them.
        distiller.reach_inside("")
    metrics = clone(Demonstrations.of(data, chains.base_specs), chains, ppo, watch)
    distiller.finish(env)
    return metrics


def start_from(
    source: Source | None,
    env: TransformedEnv,
    spare: SpareEnvs,
    ppo: PPO,
    make_networks: MakeNetworks | None,
    watch: Watch,
) -> tuple[Returns, int]:
    """Distil a teacher into a run's new networks. Also return the env steps that it took.

    Without a ``source`` the run's actor is the teacher, which serves to warm up the critic.
    """
    chains = Chains(env)
    distiller = Distiller(chains, spare, ppo, watch, is_own_teacher=False)
    if not distiller.budget.total:
        raise ValueError("start_from needs env steps to learn from, but refit_steps is 0.")
    if source is None:
        teacher = Teacher(chains.old, copy.deepcopy(ppo.actor))
    elif is_run(source) or is_pair(source):
        if chains.inner.old:  # The teacher has its own.
            distiller.reach_inside("")
        if is_pair(source):
            run = OtherRun.of_pair(*source, chains.base_specs)
        else:
            run = OtherRun.of(source, make_networks)  # type: ignore[arg-type]
        teacher = run.teacher(chains.base_specs, ppo.device)
    else:
        teacher = function_as_teacher(source, chains.base_specs)
    acting = functools.partial(
        acting_on, device_of(teacher.policy), functools.partial(act, teacher.policy)
    )
    window = distiller.new_window()
    distiller.fill(window, teacher.chain, teacher.networks, acting, distiller.budget.total / 4)
    edit = Edit.of(chains, window.steps_of_all_ranks(), foreign=teacher.chain)
    returns = distiller.teach(teacher, edit, (ppo.actor, ppo.critic), is_fold=source is None)
    distiller.finish(env)
    return Returns(returns.teacher, None, returns.kept), distiller.budget.spent
