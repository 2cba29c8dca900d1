"""Files for many rows, in float32 throughout, and with a user's metadata."""

import json

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces

import pipeline.transforms as T
from pipeline.envs import GymWrapper, TransformedEnv
from pipeline.train import export_policy, load_policy, main
from pipeline.train.deploy import exporting
from tests.toys import Sampling
from tests.train.replays import sharpen
from tests.train.standalone import load
from tests.train.worlds import train

FORMATS = pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its observations, statistics, history and scaling of actions are all in float64."""
    folder = tmp_path_factory.mktemp("hopper")
    chain = T.Compose(T.ActionScaling(), T.ActionClip(), T.CatFrames(2, -1), T.VecNorm())
    train("Hopper-v5", chain, sharpen, out=folder, steps=32, memory="gru", hidden_sizes=(8,))
    return folder


def assert_each_row_acts_as_a_loaded_policy(run, file, rows):
    manifest, step = load(file)
    inputs = {
        n: np.zeros([rows, *x["shape"][1:]], x["dtype"]) for n, x in manifest["inputs"].items()
    }
    policies, random = [load_policy(run) for _ in range(rows)], np.random.default_rng(0)
    for t in range(8):
        observations = random.normal(0, 0.1, (rows, 11))
        firsts = t % (3 + np.arange(rows)) == 0
        is_valid = (t != 5) | (np.arange(rows) != 1)
        observations[~is_valid, 0] = np.nan
        inputs["observation"][:], inputs["is_first"][:] = observations, firsts
        outputs = step(inputs)
        inputs |= {name: outputs[f"next_{name}"] for name in inputs if name.startswith("state.")}
        assert outputs["valid"].tolist() == is_valid.tolist()
        for row in is_valid.nonzero()[0]:
            if firsts[row]:
                policies[row].reset()
            expected = policies[row].act(observations[row])
            np.testing.assert_allclose(outputs["action"][row], expected, rtol=0, atol=1e-4)


@FORMATS
def test_the_rows_of_a_batch_have_episodes_and_faults_of_their_own(run, tmp_path, suffix):
    manifest = export_policy(run, file := tmp_path / f"a{suffix}", batch=3)
    assert manifest["inputs"]["observation"] == {"shape": [3, 11], "dtype": "float64"}
    assert manifest["outputs"]["valid"] == {"shape": [3], "dtype": "bool"}
    assert_each_row_acts_as_a_loaded_policy(run, file, 3)


@FORMATS
def test_a_file_in_float32_serves_any_number_of_rows(run, tmp_path, suffix):
    manifest = export_policy(run, file := tmp_path / f"a{suffix}", batch="any", float32=True)
    assert manifest["inputs"]["observation"] == {"shape": ["batch", 11], "dtype": "float32"}
    for rows in 1, 5:
        assert_each_row_acts_as_a_loaded_policy(run, file, rows)
    assert not has_float64(file)
    if suffix == ".onnx":
        graph = onnx.load(file).graph
        sides = [*graph.input, *graph.output]
        assert {each.type.tensor_type.shape.dim[0].dim_param for each in sides} == {"batch"}


def has_float64(file):
    if file.suffix == ".onnx":
        model = onnx.shape_inference.infer_shapes(onnx.load(file))
        return "double" in onnx.printer.to_text(model)
    program = torch.export.load(file)
    values = [node.meta.get("val") for node in program.graph.nodes]
    values += [*program.constants.values(), *program.state_dict.values()]
    return any(getattr(value, "dtype", None) == torch.float64 for value in values)


@FORMATS
def test_without_the_option_a_file_keeps_float64(run, tmp_path, suffix):
    export_policy(run, file := tmp_path / f"a{suffix}")
    assert has_float64(file)


def export(file, policy=lambda x: x.float(), *chain, low=-9, high=9, **options):
    base = Sampling(spaces.Box(low, high, (2,), np.float64), spaces.Box(-99, 99, (2,)))
    env = TransformedEnv(GymWrapper(base), T.Compose(*chain))
    env.rollout(50, break_when_any_done=False)

    def acting(root):
        return root.set("action", policy(root["observation"]))

    return export_policy(env, file, policy=acting, **options)


@pytest.mark.parametrize(
    "chain",
    [
        lambda: [T.VecNorm()],
        lambda: [T.CatFrames(1, -1), T.UnsqueezeTransform(-2), T.VecNorm(clip=5)],
        lambda: [T.ObservationNorm(1e4, 0.01, standard_normal=True)],
        lambda: [T.ObservationNorm(-1e6, 100)],
        lambda: [T.UnaryTransform(["observation"], fn=lambda x: 100 * (x - 1e4))],
    ],
)
def test_float32_is_refused_where_it_would_lose_the_signal(tmp_path, chain):
    def policy(x):
        return x.flatten().tanh()

    narrow = {"low": 1e4, "high": 1e4 + 0.02}
    export(tmp_path / "exact.pt2", policy, *chain(), **narrow)
    with pytest.raises(ValueError, match="Rounding would move.*varies by far less than its size"):
        export(tmp_path / "rounded.pt2", policy, *chain(), float32=True, **narrow)
    assert not (tmp_path / "rounded.pt2").exists()


@pytest.mark.filterwarnings("ignore:.*maximum and minimum values are equal")
def test_float32_loses_nothing_of_a_large_observation_that_never_changes(tmp_path):
    export(tmp_path / "a.pt2", lambda x: x, T.VecNorm(), float32=True, low=500.1, high=500.1)
    inputs = {"observation": np.float32([500.1, 500.1]), "is_first": np.array(True)}
    assert load(tmp_path / "a.pt2")[1](inputs)["action"].tolist() == [0, 0]


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM, torch.nn.GRUCell, torch.nn.LSTMCell])
def test_torchs_recurrent_layers_serve_any_number_of_rows(tmp_path, kind):
    layer, rows = kind(2, 2), torch.randn(5, 2, dtype=torch.float64)

    def policy(x):
        return layer(x.float()[None])[0].reshape(2)

    export(tmp_path / "a.pt2", policy, batch="any")
    inputs = {"observation": rows.numpy(), "is_first": np.ones(5, bool)}
    expected = torch.stack([policy(x) for x in rows]).detach()
    np.testing.assert_allclose(load(tmp_path / "a.pt2")[1](inputs)["action"], expected, atol=1e-6)


def test_a_policy_that_was_written_for_one_env_keeps_its_rows_apart(tmp_path):
    export(tmp_path / "a.pt2", lambda x: (x - x.mean()).float(), batch="any")
    inputs = {"observation": np.array([[1.0, 3], [5, 9]]), "is_first": np.ones(2, bool)}
    assert load(tmp_path / "a.pt2")[1](inputs)["action"].tolist() == [[-1, 1], [-2, 2]]


@pytest.mark.parametrize("batch", [4, "any"])
def test_a_batch_whose_rows_are_mixed_up_is_not_written(batch, tmp_path, monkeypatch):
    def reversing(step):
        return lambda rows: {name: x.flip(0) for name, x in vmap(step)(rows).items()}

    vmap = torch.vmap
    monkeypatch.setattr(torch, "vmap", reversing)
    with pytest.raises(ValueError, match="differs from the live policy"):
        export(tmp_path / "a.pt2", batch=batch)


@FORMATS
def test_metadata_comes_back_from_the_file_as_it_was_given(tmp_path, suffix):
    given = {"joints": ("hüfte", "<knee>"), "rate": np.int64(50), "gains": torch.tensor([0.5, 2])}
    manifest = export(file := tmp_path / f"a{suffix}", metadata=given | {"version": "mine"})
    assert load(file)[0] == manifest and manifest["version"] == exporting.VERSION
    expected = {"joints": ["hüfte", "<knee>"], "rate": 50, "gains": [0.5, 2], "version": "mine"}
    assert manifest["metadata"] == expected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch": 0}, ValueError, "batch must be"),
        ({"batch": True}, (TypeError, ValueError), "batch must be"),
        ({"batch": 2**40}, ValueError, "batch"),
        ({"batch": "free"}, ValueError, 'number of rows or "any"'),
        ({"float32": "no"}, TypeError, "float32"),
        ({"metadata": ["hip"]}, TypeError, "map names to values"),
        ({"metadata": {1: "hip"}}, TypeError, "map names to values"),
        ({"metadata": {"joints": {"hip"}}}, ValueError, "JSON can hold: it has a set"),
        ({"metadata": {"limit": np.inf}}, ValueError, "JSON can hold"),
    ],
)
def test_a_bad_option_is_named_and_writes_nothing(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        export(tmp_path / "a.pt2", **options)
    assert not list(tmp_path.iterdir())


def test_the_command_takes_all_three(run, tmp_path, capsys):
    metadata = {"joints": ["thigh", "leg", "foot"], "rate": 125}
    options = ["--batch", "2", "--float32", "--metadata", json.dumps(metadata)]
    assert main(["export", str(run), "--out", str(tmp_path / "a.pt2"), *options]) == 0
    assert "observation: float32 [2, 11]" in capsys.readouterr().out
    assert load(tmp_path / "a.pt2")[0]["metadata"] == metadata


def test_a_file_holds_no_path_of_this_machine(tmp_path):
    def with_a_subgraph(x):
        with torch.autocast("cpu", enabled=False):
            return x.tanh().float()

    export(tmp_path / "a.pt2", with_a_subgraph)
    assert __file__.encode() not in (tmp_path / "a.pt2").read_bytes()
