"""The subcommands, their options and their exit codes."""

from __future__ import annotations

import dataclasses
import json
import re
import shlex
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tyro.conf import Positional, arg

from pipeline.envs import TransformedEnv
from pipeline.errors import MissingKeyError
from pipeline.figures import check_figure_name
from pipeline.files import write_atomically
from pipeline.models import carry_memory
from pipeline.seeds import seed_globals, seeding_workers
from pipeline.train.chain_files import read_chain
from pipeline.train.cli.animation import Recorder
from pipeline.train.cli.launch import with_other_ranks
from pipeline.train.cli.parts import Parts
from pipeline.train.config import JsonOptions, TrainConfig
from pipeline.train.defaults import default_chain, with_defaults
from pipeline.train.deploy.exporting import export_policy
from pipeline.train.evaluation import evaluate
from pipeline.train.ranks import Ranks
from pipeline.train.runs.checkpoints import Checkpoint
from pipeline.train.runs.plotting import plot_runs
from pipeline.train.runs.requests import edit_run
from pipeline.train.simulators import EnvMaker
from pipeline.train.trainer import Trainer
from pipeline.transforms import to_config

FAILED, BAD_USAGE, TARGET_MISSED, INTERRUPTED = 1, 2, 3, 130
# What bad input and bad luck raise. Anything else is a bug, and keeps its traceback.
_EXPECTED = (
    FloatingPointError,
    ImportError,
    MemoryError,
    MissingKeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)
_CHANGEABLE = {"steps", "env_id", "chain", "workers", "ray", "device"}  # On resuming.
_CHANGEABLE |= {"refit", "refit_max_kl", "refit_steps"}
Run = Annotated[Path, arg(metavar="DIR")]


class _UsageError(Exception):
    pass


@dataclass(frozen=True)
class _Train(Parts, TrainConfig):
    """Train a policy with PPO. An option left at None gets a value that suits the env."""

    env_id: Positional[Annotated[str, arg(metavar="ENV_ID")]] = ""
    """An id of Gymnasium or PettingZoo, such as CartPole-v1, or vmas/SCENARIO."""
    resume: Path | None = None
    """Go on with this run. Only steps, chain, workers, ray, device and refit's may change."""
    start_from: Annotated[Path | None, arg(metavar="TEACHER")] = None
    """Begin by learning from a run's folder, a file of recorded columns or a Minari id."""

    def __post_init__(self) -> None:
        """``main`` checks the options, because tyro would put this class's name in the error."""

    def execute(self, typed: set[str]) -> int:
        with with_other_ranks(), self._trainer(typed) as trainer:
            if Ranks().rank:  # Rank 0 has the folder, and reports for all.
                trainer.train()
                return 0
            return _train_and_report(trainer)

    def _trainer(self, typed: set[str]) -> Trainer:
        options: Any = {f.name: getattr(self, f.name) for f in dataclasses.fields(TrainConfig)}
        parts = self.load_parts()
        if self.resume is None:
            label = _label(self.env_id, self, ", or --resume DIR")
            if self.steps == 0 and self.start_from is None:
                raise _UsageError("steps must be at least 1, unless the run has --start-from.")
            chosen = {
                "env_id": label,
                "out": self.out or Ranks().from_first(lambda: _new_folder(label)),
            }
            parts |= {"start_from": self.start_from, "progress": True}
            return Trainer(TrainConfig(**options | chosen), distributed=True, **parts)
        if self.start_from is not None:
            raise _UsageError("--start-from begins a new run, so drop it or --resume.")
        # An option that is typed at its default value still counts, as in "--device cpu".
        given = {n: v for n, v in options.items() if n in typed or v != getattr(_Train(), n)}
        if fixed := sorted(given.keys() - _CHANGEABLE):
            option = fixed[0].replace("_", "-")
            raise _UsageError(f"A resumed run keeps its options: drop --{option}.")
        return Trainer.resume(self.resume, distributed=True, **given, **parts)


def _train_and_report(trainer: Trainer) -> int:
    config, ranks = trainer.config, Ranks().size
    assert config.out is not None
    on_ranks = f" on {ranks} ranks" if ranks > 1 else ""
    print(f"Training on {config.env_id} from step {trainer.step:,}{on_ranks}, in {config.out}")
    print(trainer.env, flush=True)
    try:
        trainer.train(progress=True)
    except KeyboardInterrupt:
        step, folder = Checkpoint.load(config.out).run["step"], shlex.quote(str(config.out))
        _complain(f"Saved at step {step:,}. Go on with: pipeline train --resume {folder}")
        raise
    except FloatingPointError as error:
        step = Checkpoint.load(config.out).run["step"]
        raise FloatingPointError(f"{error} The checkpoint of step {step:,} stays.") from None
    print(f"Saved {config.out} at step {trainer.step:,}.")
    if trainer.reached_target:
        print(f"Reached the target return of {config.target_return:g}.")
    elif config.target_return is not None:
        _complain(f"The return did not reach the target of {config.target_return:g}.")
        return TARGET_MISSED
    return 0


def _label(env_id: str, parts: Parts, other_ways: str = "") -> str:
    if not (env_id or parts.env_factory):
        raise _UsageError(f"Give an ENV_ID, such as CartPole-v1, or --env-factory{other_ways}.")
    return env_id or str(parts.env_factory).replace(":", ".")


def _new_folder(env_id: str) -> Path:
    name = re.sub(r"[^\w.-]", "-", env_id) + time.strftime("-%Y%m%d-%H%M%S")
    folder = Path("runs", name)
    return Path(tempfile.mkdtemp(prefix=f"{name}-", dir="runs")) if folder.exists() else folder


@dataclass(frozen=True)
class _Edit:
    """Hand a new chain to a run that is training, and wait until it is applied or refused."""

    run: Positional[Run]
    """The folder of the run."""
    chain: Positional[Annotated[Path, arg(metavar="FILE")]]
    """A JSON chain. Transforms that stay keep their statistics."""

    def execute(self) -> int:
        try:
            print(edit_run(self.run, self.chain))
        except KeyboardInterrupt:
            _complain("The chain is withdrawn. If the run has begun the edit, it still makes it.")
            raise
        return 0


@dataclass(frozen=True)
class _Eval(Parts):
    """Play whole episodes with frozen statistics, and report their raw returns."""

    run: Positional[Run]
    """The folder of a run."""
    episodes: int = 10
    """How many episodes to play."""
    seed: int = 0
    """Seeds the env, and the actions if they are sampled."""
    sample: bool = False
    """Sample actions, as in training, and do not take the most likely ones."""
    json: bool = False
    """Print one JSON object."""
    gif: Path | None = None
    """Save the first 1,000 frames to this file."""
    mp4: Path | None = None
    """Save the episodes to this video file."""
    env_id: str | None = None
    """Another id for the env, such as module:Name-v0 if a module has to register it."""
    env_kwargs: JsonOptions = field(default_factory=dict)
    """Arguments for gymnasium.make, over those of the run."""

    def execute(self) -> int:
        _check_at_least("episodes", self.episodes, 1)
        _check_at_least("seed", self.seed, 0)
        parts, saved = self.load_parts(), Checkpoint.load(self.run)
        config = saved.config(self.env_id)
        saved.check_env_factory(parts["env"])
        films = {suffix: file for suffix, file in ((".gif", self.gif), (".mp4", self.mp4)) if file}
        maker = EnvMaker(config.env_id, config.env_kwargs | self.env_kwargs, parts["env"])
        if films and maker.takes("render_mode"):
            maker = dataclasses.replace(maker, kwargs={**maker.kwargs, "render_mode": "rgb_array"})
        seed_globals(self.seed)
        with seeding_workers(self.seed), maker.batch(1) as made:
            saved.restore_env(made)
            env = TransformedEnv(made, saved.chain(parts["transform"]))
            actor = saved.networks(env.specs, parts["networks"])[0].to(env.device).eval()
            carry_memory(env, actor)
            recorder = Recorder(made, actor, films) if films else None
            seed_globals(self.seed)
            returns = evaluate(
                env, recorder or actor, self.episodes, seed=self.seed, deterministic=not self.sample
            )
            if recorder:
                recorder.save()
        mean, std = statistics.fmean(returns), statistics.pstdev(returns)
        summary = {"mean_return": mean, "std_return": std, "episodes": len(returns)}
        text = f"Return {mean:.2f} +/- {std:.2f} over {len(returns)} episodes of {config.env_id}"
        print(json.dumps(summary | {"returns": returns}) if self.json else text)
        return 0


@dataclass(frozen=True)
class _Plot(Parts):
    """Draw return and explained variance against steps, with the mean and a band over seeds."""

    runs: Positional[Annotated[list[Path], arg(metavar="DIR")]]
    """The folders of the runs."""
    out: Path
    """A .png, .svg or .pdf file."""

    def execute(self) -> int:
        if not self.runs:
            raise _UsageError("Give the folder of at least one run.")
        self.load_parts()
        plot_runs(self.runs, self.out)
        print(f"Wrote {self.out}")
        return 0


@dataclass(frozen=True)
class _Export(Parts):
    """Write the policy and its preprocessing as one file that runs without this library."""

    run: Positional[Run]
    """The folder of a run."""
    out: Path
    """A .pt2 or .onnx file."""
    batch: int | Literal["any"] | None = None
    """Serve this many robots or agents in one call, or any number of them."""
    float32: bool = False
    """Use float32 in place of float64 throughout, for runtimes that have none."""
    metadata: JsonOptions = field(default_factory=dict)
    """Entries of your own for the manifest, such as joint names and the control rate."""

    def execute(self) -> int:
        parts = self.load_parts()
        manifest = export_policy(
            self.run,
            self.out,
            networks=parts["networks"],
            transform=parts["transform"],
            batch=self.batch,
            float32=self.float32,
            metadata=self.metadata,
        )
        print(f"Wrote {self.out}")
        for side in "input", "output":
            for name, entry in manifest[f"{side}s"].items():
                print(f"  {side:<7}{name}: {entry['dtype']} {entry['shape']}")
        return 0


@dataclass(frozen=True)
class _Inspect(Parts):
    """Show a chain's stages and specs, and the time that each takes or the values that it gives."""

    env_id: Positional[Annotated[str, arg(metavar="ENV_ID")]] = ""
    """A Gymnasium id, such as CartPole-v1."""
    chain: Path | None = None
    """A JSON chain to show in place of the default one."""
    save_chain: Path | None = None
    """Write the chain to this new JSON file, to edit and pass to train --chain."""
    steps: int = 1000
    """Random steps to take."""
    values: bool = False
    """Show the values at each stage, and likely mistakes, in place of the times."""
    plot: Path | None = None
    """Draw those values to this .png, .svg or .pdf file."""
    env_kwargs: JsonOptions = field(default_factory=dict)
    """Arguments for gymnasium.make."""

    def execute(self) -> int:
        _check_at_least("steps", self.steps, 1)
        if self.save_chain and self.save_chain.exists():
            raise FileExistsError(f"{self.save_chain} exists already. Choose another name.")
        if self.chain and self.transform:
            raise _UsageError("Give the chain as --chain or as --transform, not both.")
        if self.plot:
            check_figure_name(self.plot)
        parts = self.load_parts()
        maker = EnvMaker(_label(self.env_id, self), self.env_kwargs, parts["env"])
        with maker.smallest() as bare:
            chain = read_chain(self.chain) if self.chain else parts["transform"]
            if chain is None:
                config = with_defaults(TrainConfig(maker.env_id), bare.specs)
                chain = default_chain(config, bare.specs, maker.is_atari)
            env = TransformedEnv(bare, chain)
            if self.values or self.plot:
                self._show_values(env)
            else:
                times = env.profile(self.steps)
                print(f"{env}\n\nTime for each step:\n{times}")
        if self.save_chain:
            write_atomically(
                self.save_chain, json.dumps(to_config(chain), indent=2).encode() + b"\n"
            )
        return 0

    def _show_values(self, env: TransformedEnv) -> None:
        summary = env.summarize(self.steps)
        print(f"{env}\n\nValues in {self.steps:,} random steps:\n{summary}")
        if self.plot:
            summary.plot(self.plot)
            print(f"Wrote {self.plot}")


def _check_at_least(name: str, value: int, least: int) -> None:
    if value < least:
        raise _UsageError(f"--{name} must be at least {least}, but is {value}.")


def _complain(message: object) -> None:
    print(f"pipeline: {message}", file=sys.stderr, flush=True)


def _is_foreign(error: BaseException) -> bool:
    """Whether an error began outside this library, and so may be a bug in the user's code."""
    while error.__cause__ is not None:
        error = error.__cause__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    return bool(packages - {"pipeline"} - sys.stdlib_module_names)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code.

    A script of your own can end with ``sys.exit(main())``, and so get every command.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    shows_traceback = "--traceback" in words
    words = [word for word in words if word != "--traceback"]
    commands: dict[str, Any] = {
        "train": _Train,
        "edit": _Edit,
        "eval": _Eval,
        "plot": _Plot,
        "export": _Export,
        "inspect": _Inspect,
    }
    try:
        command: Any = tyro.extras.subcommand_cli_from_dict(
            commands,
            prog="pipeline",
            description="Train, evaluate and deploy a policy together with its preprocessing. "
            "Add --traceback to any command to see where an error came from.",
            args=words,
        )
        if isinstance(command, _Train):
            TrainConfig.__post_init__(command)
    except SystemExit as stop:
        return int(stop.code or 0)
    except (TypeError, ValueError) as error:
        _complain(error)
        return BAD_USAGE
    options = (word[2:].partition("=")[0] for word in words if word[:2] == "--")
    typed = {option.removeprefix("no-").replace("-", "_") for option in options}
    try:
        return command.execute(typed) if isinstance(command, _Train) else command.execute()
    except _UsageError as error:
        _complain(error)
        return BAD_USAGE
    except _EXPECTED as error:
        if shows_traceback:
            traceback.print_exception(error)
        hint = (
            " Add --traceback to see where." if not shows_traceback and _is_foreign(error) else ""
        )
        _complain(f"{str(error) or type(error).__name__}{hint}")
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
