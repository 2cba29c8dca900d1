"""What compile() adds: how often it compiles, what it leaves out, and what it keeps alive."""

import collections
import dataclasses
import gc
import weakref

import pytest
import torch

from pipeline import transforms as T
from pipeline.engine.compiling import compiler
from pipeline.envs import GymEnv, SerialEnv, TensorEnv, TransformedEnv
from pipeline.testing import BrokenLawError, check_transform
from tests.tensor_toys import DISABLED, MODES, NEXT_STEP, SAME_STEP, Counters, play
from tests.toys import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Counting:
    """A backend for torch.compile that counts its graphs, and how often they run."""

    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, graph, inputs):
        self.graphs.append(weakref.ref(graph))

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


def pair(*transforms, simulator=True, backend=None, **options):
    """Return a compiled env, the same env on the host, and the backend."""
    chain, backend = T.Compose(*transforms), backend or Counting()
    env, host = (TransformedEnv(TensorEnv(Counters(**options)), chain.clone()) for _ in range(2))
    assert env.compile(simulator, backend=backend) is env
    return env, host, backend


def assert_go_on_alike(env, host, steps=3):
    ours, theirs = (play(each, steps, auto_reset=False) for each in (env, host))
    assert_same(ours, theirs, rtol=1e-5, atol=1e-5)


def robotics_chain():
    return T.ActionClip(), T.VecNorm(decay=0.9), T.CatFrames(3, -1), T.RewardNorm(clip=5.0)


@pytest.mark.parametrize("mode", MODES)
def test_a_whole_step_is_one_graph_that_is_compiled_once(mode):
    env, host, backend = pair(*robotics_chain(), mode=mode)
    for each in env, host:
        play(each, 2)  # The simulator's own attributes settle in its first step.
    graphs, runs = len(backend.graphs), backend.runs
    assert_go_on_alike(env, host, 4)
    env.rand_step(env.reset())
    assert graphs == len(backend.graphs) == 1 and backend.runs - runs == 5


@pytest.mark.parametrize("simulator", [False, True])
def test_the_default_backend_gives_the_hosts_data_and_statistics(simulator):
    env, host, _ = pair(*robotics_chain(), simulator=simulator, backend="inductor")
    assert_go_on_alike(env, host, 7)
    torch.testing.assert_close(env.state_dict(), host.state_dict())


@pytest.mark.parametrize(
    "base",
    [
        lambda: GymEnv("CartPole-v1"),
        lambda: GymEnv("CartPole-v1", num_envs=3),
        lambda: SerialEnv(2, lambda: TransformedEnv(GymEnv("CartPole-v1"), keep_raw=True)),
    ],
    ids=["single", "fillers", "serial"],
)
def test_a_chain_around_a_gymnasium_env_can_be_compiled_in_mid_episode(base):
    env, host = (TransformedEnv(base(), T.Compose(*robotics_chain()[1:])) for _ in range(2))
    assert_go_on_alike(env, host)
    env.compile(backend=(backend := Counting()))
    assert_go_on_alike(env, host, 40)
    assert backend.runs >= 80


class Scaling(T.TensorTransform):
    def __init__(self, gain):
        super().__init__(["observation"])
        self.gain = gain

    def transform_tensor(self, x):
        return x * self.gain


def test_a_schedule_of_floats_compiles_nothing_after_its_first_change():
    members = [T.RewardScaling(0, 1), T.ClipTransform(high=50), Scaling(1.0), T.VecNorm(clip=10)]
    env, host, backend = pair(*members, T.RewardNorm())
    counts = []
    for update in range(12):
        assert_go_on_alike(env, host, 2)
        counts.append(len(backend.graphs))
        for chain in env.transform, host.transform:
            value = 0.9 / (update + 1)
            chain[0].scale, chain[1].high, chain[2].gain = value, 40 + value, value
            chain[3].clip, chain[3].eps, chain[4].gamma = value, value, value
    assert counts == [1] + [2] * 11
    assert type(env.transform[2].gain) is float


@pytest.mark.parametrize(
    "function",
    [
        lambda x, gain: x * 2 if gain > 0.5 else x,
        lambda x, gain: torch.add(x, x, alpha=gain),
        lambda x, gain: x * gain if isinstance(gain, float) else x,
    ],
    ids=["branch", "scalar argument", "type"],
)
def test_a_setting_that_must_be_a_float_still_takes_effect(function):
    class Needy(Scaling):
        def transform_tensor(self, x):
            return function(x, self.gain)

    env, host, _ = pair(Needy(1.0), backend="aot_eager")
    assert_go_on_alike(env, host)
    with pytest.warns(UserWarning, match=r"The Needy.*\['gain'\] as Python floats"):
        for gain in 0.25, 0.75, 0.5:
            env.transform[0].gain = host.transform[0].gain = gain
            assert_go_on_alike(env, host)


@pytest.mark.slow
def test_the_default_backend_follows_a_schedule():
    class Bonus(Scaling):
        def transform_tensor(self, x):
            return x + (x > 2) * self.gain  # With a float64 gain, this would be float64.

    env, host, _ = pair(Bonus(1.0), T.CatFrames(2, -1, padding="constant"), backend="inductor")
    for value in 1.0, 0.9, 0.8, 0.7:
        for chain in env.transform, host.transform:
            chain[0].gain = chain[1].padding_value = value
        assert_go_on_alike(env, host, 4)


def test_an_error_of_a_running_graph_steps_nothing_twice():
    factor = T.UnaryTransform(fn=lambda x: torch.linalg.cholesky((x - 2).abs()[..., None])[..., 0])
    env = pair(factor)[0]
    env.reset()
    with pytest.raises(torch.linalg.LinAlgError):
        env.rand_step()
    assert env.get_attr("t").max() <= 1


def test_a_seed_reaches_the_next_reset_of_a_compiled_simulator():
    class Seeded(Counters):
        def reset(self, *, seed=None, options=None):
            self.episode = self.episode + (seed or 0)
            return super().reset(options=options)

    runs = []
    for env in TensorEnv(Seeded()), TensorEnv(Seeded()).compile(True, backend="eager"):
        env.rand_step(env.reset())
        env.set_seed(7)
        runs.append(env.rollout(5, break_when_any_done=False, auto_reset=False))
    assert runs[0]["observation"].max() > 70
    assert_same(*runs)


def test_episode_state_must_keep_its_shape():
    class Growing(T.Transform):
        def update(self, frame, state):
            return {"seen": torch.cat([*(state or {}).values(), frame["observation"]], -1)}

    with pytest.raises(ValueError, match=r"keep its shape.*\(2, 1\) to \(2, 2\)"):
        play(pair(Growing())[0], 2)


def test_freezing_takes_effect_at_once():
    env, host, _ = pair(T.VecNorm())
    for change in "unfreeze", "freeze", "unfreeze":
        for each in env, host:
            getattr(each.transform, change)()
        assert_go_on_alike(env, host)


@pytest.mark.slow
def test_a_hundred_edits_stay_compiled_and_keep_few_graphs_alive():
    env, host, backend = pair(T.CatFrames(1, -1), mode=NEXT_STEP, simulator=False)
    removed = []
    for edit in range(100):
        length = 2 + (edit if edit < 40 else 20 + edit % 20)  # More kinds than are kept.
        removed.append(weakref.ref(env.transform[0]))
        env.transform[0], host.transform[0] = T.CatFrames(length, -1), T.CatFrames(length, -1)
        runs = backend.runs
        assert_go_on_alike(env, host, 1)
        assert backend.runs == runs + 2  # Before the simulator, and after it.
    for _ in range(3):  # Freeing a function frees its graphs only in a later pass.
        gc.collect()
    assert sum(ref() is not None for ref in removed) <= 1
    assert sum(ref() is not None for ref in backend.graphs) <= compiler._KEPT_SEGMENTS + 1


def test_a_chain_like_an_earlier_one_compiles_nothing():
    env, host, backend = pair()
    for edit in range(6):
        for chain in env.transform, host.transform:
            chain[:] = [T.VecNorm(), T.CatFrames(2 + edit % 2, -1), T.ObservationNorm(edit, 2)]
        assert_go_on_alike(env, host, 2)
    assert len(backend.graphs) == 2


def test_chains_that_differ_only_inside_a_function_stay_compiled():
    env, host, backend = pair()
    for name in "abs", "cos", "sin", "tanh", "exp", "neg", "square", "sqrt", "log", "atan", "erf":
        for chain in env.transform, host.transform:
            chain[:] = [T.UnaryTransform(fn=lambda x, name=name: getattr(x, name)())]
        assert_go_on_alike(env, host, 2)
    assert len(backend.graphs) == 11


class Branching(T.TensorTransform):
    def transform_tensor(self, x):
        return x.clamp(max=2) if x.max() > 2 else x


def test_a_hook_that_branches_on_values_runs_uncompiled_between_compiled_ones():
    env, host, backend = pair(T.VecNorm(out_keys=["z"]), Branching("observation"), T.RewardSum())
    with pytest.warns(UserWarning, match="The Branching at position 1 cannot be traced"):
        assert_go_on_alike(env, host, 2)
    runs = backend.runs
    assert_go_on_alike(env, host, 5)
    assert backend.runs - runs == 5 * 3


def test_a_simulator_that_cannot_be_traced_is_named_and_left_out():
    class Reading(Counters):
        def step(self, action):
            assert action.abs().max() <= 1 or print("out of bounds")
            return super().step(action) if self.t.max() < 99 else None

    env = TransformedEnv(TensorEnv(Reading()), T.VecNorm()).compile(True, backend=Counting())
    with pytest.warns(UserWarning, match="step of the simulator cannot be traced"):
        assert_go_on_alike(env, TransformedEnv(TensorEnv(Counters()), T.VecNorm()))


def test_a_simulator_that_keeps_compiling_is_named_and_left_out():
    class Logging(Counters):
        name = ""

        def step(self, action):
            self.name += "x"
            return super().step(action)

    env = TensorEnv(Logging()).compile(True, backend=(backend := Counting()))
    with pytest.warns(UserWarning, match="again and again.*step of the simulator"):
        assert_go_on_alike(env, TensorEnv(Counters()), 30)
    assert len(backend.graphs) < 15 and env.get_attr("name") == "x" * 30


def test_a_hooks_own_error_and_a_failing_backend_are_raised():
    class Narrowing(T.Transform):
        def render(self, frame, state):
            later = state is not None and state["count"].shape[-1] > 1
            return frame | {"observation": frame["observation"][..., :0]} if later else frame

        def update(self, frame, state):
            return {"count": frame["done"] if state is None else frame["done"].repeat(1, 2)}

    with pytest.raises(ValueError, match="Narrowing at position 0 gave 'observation' shape"):
        play(pair(Narrowing())[0], 1)

    def broken(graph, inputs):
        raise OSError("no compiler")

    with pytest.raises(RuntimeError, match="no compiler"):
        play(pair(T.VecNorm(), backend=broken)[0], 1)


def test_bad_options_are_refused_before_anything_changes():
    env = TransformedEnv(TensorEnv(Counters()))
    play(env, 1)
    with pytest.raises(TypeError, match="speed"):
        env.compile(speed=3)
    with pytest.raises(RuntimeError, match="Invalid backend"):
        env.compile(backend="nowhere")
    with pytest.raises(TypeError, match="True or False"):
        env.compile("eager")
    assert env.rand_step()["next", "observation"].tolist() == [[3], [3]]


class Overwriting:
    """A backend whose graphs, like CUDA graphs, spoil all their earlier outputs when one runs."""

    def __init__(self):
        self.outputs = []

    def __call__(self, graph, inputs):
        def run(*args):
            for output in self.outputs:
                output.fill_(1)
            outputs = graph(*args)
            self.outputs = [x for x in outputs if not any(x is given for given in args)]
            return outputs

        return run


@pytest.mark.parametrize("mode", [DISABLED, SAME_STEP])
@pytest.mark.parametrize("simulator", [False, True])
def test_nothing_is_kept_in_memory_that_a_graph_writes_again(monkeypatch, mode, simulator):
    def compare():
        env, host, _ = pair(
            *robotics_chain(), simulator=simulator, backend=Overwriting(), mode=mode
        )
        assert_go_on_alike(env, host, 6)

    with pytest.raises((AssertionError, RuntimeError)):
        compare()
    monkeypatch.setattr(compiler, "needs_copies", lambda device: True)
    compare()


class Peak(T.Transform):
    """Keeps what it learns in a buffer that it replaces."""

    def __init__(self):
        super().__init__(["observation"])
        self.register_buffer("peak", torch.zeros(()))

    def learn(self, frame, state, mask):
        self.peak = self.peak.maximum(torch.where(mask, frame["observation"], 0).max())

    def render(self, frame, state):
        return frame | {"observation": frame["observation"] / self.peak}


Clock = collections.namedtuple("Clock", "t")


@dataclasses.dataclass
class State:
    clock: Clock


class Nested(Counters):
    t = property(
        lambda self: self.state.clock.t,
        lambda self, t: setattr(self, "state", State(Clock(t))),
    )


def test_what_users_code_keeps_is_copied_out_of_a_graph_too(monkeypatch):
    monkeypatch.setattr(compiler, "needs_copies", lambda device: True)
    env, host = (TransformedEnv(TensorEnv(Nested()), Peak()) for _ in range(2))
    assert_go_on_alike(env.compile(True, backend=Overwriting()), host, 6)


class Total(T.TensorTransform):
    total = torch.zeros(())

    def transform_tensor(self, x):
        earlier, self.total = self.total, self.total + x.max()
        return x + earlier


class Bonus:
    """A wrapper that keeps a tensor."""

    def __init__(self, env):
        self.env, self.total = env, torch.zeros(2)

    def __getattr__(self, name):
        return getattr(self.env, name)

    def step(self, action):
        observation, reward, *others = self.env.step(action)
        self.total = self.total + reward
        return observation, self.total + 0, *others


def test_so_is_what_a_tensor_function_or_an_inner_wrapper_keeps(monkeypatch):
    def rollout(**options):
        env = TransformedEnv(TensorEnv(Bonus(Bonus(Bonus(Counters())))), Total())
        return play(env.compile(True, **options), 5)

    monkeypatch.setattr(compiler, "needs_copies", lambda device: True)
    assert_same(rollout(backend=Overwriting()), rollout(backend="eager"))


def test_no_output_of_a_graph_outlives_its_step(monkeypatch):
    """Torch would take the next CUDA graph for a continuation of that one, and record it anew."""
    outputs = []

    def backend(graph, inputs):
        def run(*args):
            results = graph(*args)
            outputs.extend(weakref.ref(x) for x in results if not any(x is y for y in args))
            return results

        return run

    monkeypatch.setattr(compiler, "needs_copies", lambda device: True)
    env = pair(*robotics_chain(), simulator=True, backend=backend)[0]
    play(env, 3)
    outputs.clear()
    play(env, 3, auto_reset=False)
    assert outputs and not any(ref() is not None for ref in outputs)


def test_a_graph_writes_only_into_inputs_that_torch_holds_static():
    """Otherwise torch would not capture it in a CUDA graph."""
    written = []

    def backend(graph, inputs):
        def run(*args):
            versions = [x._version for x in args]
            outputs = graph(*args)
            for node, x, version in zip(graph.graph.find_nodes(op="placeholder"), args, versions):
                if x._version != version:
                    written.append(node.meta["tensor_dict"].get("_dynamo_static_input_type"))
            return outputs

        return run

    play(pair(*robotics_chain(), simulator=False, backend=backend)[0], 1)
    assert written == ["unguarded"] * 3  # VecNorm in the step and in the reset, and RewardNorm.


def test_an_env_on_the_cpu_stays_on_arrays_unless_a_backend_is_named():
    class Kinds(T.Transform):
        arrays = True

        def render(self, frame, state):
            return frame | {"reward": frame["reward"] * 0 + torch.is_tensor(frame["reward"])}

    def is_on_tensors(**options):
        env = TransformedEnv(TensorEnv(Counters()), Kinds(["reward"]))
        return play(env.compile(simulator=True, **options), 1)["next", "reward"].all()

    assert not is_on_tensors() and not is_on_tensors(mode="reduce-overhead")
    assert is_on_tensors(backend="eager")


def test_the_guards_of_a_graph_go_with_it(monkeypatch):
    def guards():
        gc.collect()
        gc.collect()  # The first has only run the finalisers.
        return sum(type(each).__name__ == "GuardManagerWrapper" for each in gc.get_objects())

    monkeypatch.setattr(compiler, "_KEPT_SEGMENTS", 1)
    env, counts = TransformedEnv(TensorEnv(Counters())).compile(backend="eager"), []
    for frames in 2, 3, 4, 5:
        env.transform[:] = [T.CatFrames(frames, -1)]
        play(env, 2)
        counts.append(guards())
    assert 0 < counts[-1] <= counts[1]


def test_a_gpu_gets_cuda_graphs_unless_the_options_choose_otherwise():
    gpu = torch.device("cuda")
    assert compiler._for_device({}, gpu) == {"options": {"triton.cudagraphs": True}}
    for options in {"mode": "default"}, {"backend": "eager"}:
        assert compiler._for_device(options, gpu) == options
    assert compiler._for_device({}, torch.device("cpu")) == {}


def test_check_transform_only_warns_of_a_hook_that_cannot_be_traced():
    class Checking(T.TensorTransform):
        def transform_tensor(self, x):
            return x if x.isfinite().all() else x.nan_to_num()

    with pytest.warns(UserWarning, match="The Checking.*cannot be traced"):
        check_transform(Checking(), GymEnv("CartPole-v1"), steps=4)


def test_check_transform_finds_a_learn_that_ignores_its_mask():
    class Ignoring(T.Transform):
        def __init__(self):
            super().__init__(["observation"], [])
            self.statistics = T.Statistics()

        def learn(self, frame, state, mask):
            self.statistics.update({"observation": frame["observation"]})

    with pytest.raises(BrokenLawError, match=r"Law 9 \(tensor equals host\)") as caught:
        check_transform(Ignoring(), GymEnv("CartPole-v1"), steps=4)
    assert list(caught.value.broken) == [9]
