import contextlib
import json
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from retry.api import retry_call

from pipeline.train import Trainer, main, read_metrics
from pipeline.train.runs.checkpoints import Checkpoint
from tests.train.worlds import train

ROOT = Path(__file__).parents[2]
RUN = Path(__file__).parent / "fixtures" / "run_v1"
SMALL = ["--envs", "2", "--rollout-steps", "16", "--epochs", "1"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


def run(capsys, *words):
    code = main(list(map(str, words)))
    return code, *capsys.readouterr()


def test_training_prints_plain_lines_and_says_when_it_swaps_a_transform(tmp_path, capsys):
    first, second = ROOT / "examples" / "cartpole_chain.json", tmp_path / "padded.json"
    second.write_text(first.read_text().replace('"N": 4', '"N": 4, "padding": "constant"'))
    tmp_path = tmp_path / "run"
    words = ["--steps", 64, "--out", tmp_path, "--chain", first, "--chain-at", 32, second]
    code, out, err = run(capsys, "train", "CartPole-v1", *SMALL, *words)
    assert (code, err) == (0, "")
    assert re.search(r"step +64 +return .* explained variance .* KL .* clip .* steps/s", out)
    assert re.search("at step 32: swapped CatFrames.* for CatFrames.*padding='constant'", out)
    assert "\x1b" not in out
    assert run(capsys, "train", "--resume", tmp_path, "--steps", 96)[0] == 0
    assert [row["step"] for row in read_metrics(tmp_path)] == [32, 64, 96]


def test_a_terminal_gets_a_bar(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    out = run(capsys, "train", "CartPole-v1", *SMALL, "--steps", 32, "--out", tmp_path)[1]
    assert re.search("━.*steps/s +return .* EV .* KL .* clip", out)


def test_eval_prints_raw_returns_as_json(tmp_path, capsys):
    train("Counting-v0", out=tmp_path, env_kwargs={"length": 3})
    code, out, _ = run(capsys, "eval", tmp_path, "--episodes", 2, "--json")
    expected = {"mean_return": 6, "std_return": 0, "episodes": 2, "returns": [6, 6]}
    assert (code, json.loads(out)) == (0, expected)


def test_eval_saves_a_gif_and_plot_a_png(tmp_path, capsys):
    short = ["--episodes", 1, "--env-kwargs", '{"max_episode_steps": 4}']
    assert run(capsys, "eval", RUN, *short, "--gif", tmp_path / "a.gif")[0] == 0
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.size, gif.is_animated) == ((600, 400), True)
    assert run(capsys, "plot", RUN, RUN, "--out", tmp_path / "a.png")[0] == 0
    with Image.open(tmp_path / "a.png") as png:
        assert (31, 119, 180) in {colour for _, colour in png.convert("RGB").getcolors(2**24)}


def test_export_lists_the_inputs(tmp_path, capsys):
    code, out, _ = run(capsys, "export", RUN, "--out", tmp_path / "a.pt2")
    assert (code, (tmp_path / "a.pt2").exists()) == (0, True)
    assert "input  observation: float32 [4]\n  input  is_first: bool []" in out


def test_inspect_shows_stages_and_times_and_saves_the_chain(tmp_path, capsys):
    file = tmp_path / "chain.json"
    code, out, _ = run(capsys, "inspect", "Pendulum-v1", "--steps", 5, "--save-chain", file)
    assert code == 0
    assert re.search(r"\[1\] VecNorm\(.*shape=\(3,\).*\[1\] VecNorm +[\d.]+ µs", out, re.DOTALL)
    kinds = [entry["type"] for entry in json.loads(file.read_text())["transforms"]]
    assert kinds == ["ActionClip", "VecNorm", "RewardNorm"]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["train"], 2, "Give an ENV_ID"),
        (["train", "CartPole-v1", "--steps", 0], 2, "steps must be at least 1"),
        (["train", "CartPole-v1", "--stepz", 1], 2, "--stepz"),
        (["train", "--resume", RUN, "--seed", 0], 2, "drop --seed"),
        (["eval", RUN, "--episodes", 0], 2, "--episodes must be at least 1"),
        (["train", "CartPol-v1"], 1, "Unknown env id 'CartPol-v1'.*CartPole"),
        (["train", "CartPole-v1", "--out", RUN], 1, "holds a run already"),
        (["train", "CartPole-v1", "--device", "gpu"], 1, "device 'gpu' cannot be used"),
        (["train", "CartPole-v1", "--chain", "no.json"], 1, "Cannot read the chain no.json"),
        (["train", "--resume", RUN, "--steps", 8], 1, "has 64 already"),
        (["train", "Acrobot-v1", "--resume", RUN], 1, "is on CartPole-v1"),
        (["eval", "."], 1, "not the folder of a run"),
        (["eval", RUN, "--env-id", "Acrobot-v1"], 1, r"shape \(4,\)"),
        (["export", RUN, "--out", "a.pt"], 1, r"must end in \.pt2 or \.onnx"),
    ],
)
def test_a_failure_has_its_exit_code_and_leaves_no_files(
    tmp_path, capsys, monkeypatch, words, code, message
):
    monkeypatch.chdir(tmp_path)
    result, out, err = run(capsys, *words)
    assert (result, out, list(tmp_path.iterdir())) == (code, "", [])
    assert re.search(message, err)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--target-return", 500], 3, "did not reach the target"),
        (["--learning-rate", 1e30, "--minibatch-size", 8], 1, "NaN.*learning rate.*step 0 stays"),
    ],
)
def test_a_run_that_goes_wrong_does_not_exit_with_zero(tmp_path, capsys, words, code, message):
    result, _, err = run(
        capsys, "train", "CartPole-v1", *SMALL, "--steps", 64, "--out", tmp_path, *words
    )
    assert result == code
    assert re.search(message, err)


@pytest.mark.parametrize("command", ["train", "eval", "plot", "export", "inspect"])
def test_each_command_has_help(capsys, command):
    code, out, _ = run(capsys, command, "--help")
    assert (code, f"pipeline {command}" in out) == (0, True)


def test_a_missing_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    code, _, err = run(capsys, "export", RUN, "--out", tmp_path / "a.onnx")
    assert (code, "rl-pipeline[onnx]" in err) == (1, True)


@contextlib.contextmanager
def training(*words, prepare=lambda: None):
    def start():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background shell would ignore it.
        prepare()

    command = [sys.executable, "-m", "pipeline", "train", *map(str, words)]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, cwd=ROOT, preexec_fn=start, start_new_session=True, **streams
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_updates(folder):
    retry_call(
        lambda: read_metrics(folder)[1], exceptions=(OSError, IndexError), tries=2400, delay=0.05
    )


@posix
def test_ctrl_c_saves_the_last_update_and_exits_with_130(tmp_path):
    endless = ["--steps", 10**9, "--checkpoint-seconds", 10**6, "--workers", 1]
    with training("CartPole-v1", *SMALL, *endless, "--out", tmp_path) as process:
        wait_for_updates(tmp_path)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does: the worker gets it too.
        err = process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert re.fullmatch(r"pipeline: Saved at step .* --resume .*\n", err)
    assert Checkpoint.load(tmp_path).run["step"] == read_metrics(tmp_path)[-1]["step"]


@posix
def test_the_checkpoint_loads_at_any_moment_and_after_a_kill(tmp_path):
    # Wide layers and a save after every update keep the process writing for much of its time.
    busy = ["--steps", 10**9, "--checkpoint-seconds", 0, "--hidden-sizes", 256, 256]
    with training("CartPole-v1", *SMALL, *busy, "--out", tmp_path) as process:
        wait_for_updates(tmp_path)
        for _ in range(40):
            Checkpoint.load(tmp_path)
        retry_call(
            lambda: next(tmp_path.glob("*.partial")),
            exceptions=StopIteration,
            tries=10**6,
            logger=None,
        )
        process.kill()
    step = Checkpoint.load(tmp_path).run["step"]
    with Trainer.resume(tmp_path, steps=step + 32) as trainer:
        trainer.train()
    assert [row["step"] for row in read_metrics(tmp_path)] == list(range(32, step + 33, 32))
    assert not list(tmp_path.glob("*.partial"))


@posix
def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, capsys):
    import resource

    def fill_disk():  # Half a checkpoint fits.
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    assert run(capsys, "train", "CartPole-v1", *SMALL, "--steps", 32, "--out", tmp_path)[0] == 0
    with training("--resume", tmp_path, "--steps", 64, prepare=fill_disk) as process:
        err = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert re.fullmatch(
        r"pipeline: Cannot write .*File too large. The earlier file is intact.\n", err
    )
    with Trainer.resume(tmp_path, steps=64) as trainer:
        assert (trainer.step, trainer.train()["step"]) == (32, 64)


def test_the_curriculum_example_runs_through_its_stages(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["curriculum.py", "--steps", "4096"])
    runpy.run_path(str(ROOT / "examples" / "curriculum.py"), run_name="__main__")
    assert "episodes now last up to 50 steps" in capsys.readouterr().out


def test_a_bad_value_is_named_by_its_option(capsys):
    assert main(["train", "CartPole-v1", "--gamma", "2"]) == 2
    assert capsys.readouterr().err == "pipeline: gamma must be from 0 to 1, but got 2.0.\n"
