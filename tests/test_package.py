"""The package as a whole: its layers, its public names, and what importing it needs."""

import ast
import functools
import graphlib
import importlib
import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

# A package may import those on lower levels. The modules at the top of pipeline/ are level 0.
LEVELS = {"arrays": 0.5, "specs": 1, "engine": 2, "transforms": 3, "envs": 4}
LEVELS |= {"models": 5, "objectives": 5, "data": 5, "train": 6, "testing": 6}
LEVELS |= {"bridges": 7, "__main__": 7}
PEERS = {"torchrl", "stable_baselines3", "sb3_contrib", "rsl_rl", "treevalue", "torchvision"}


def imports():
    for file in sorted((ROOT / "pipeline").rglob("*.py")):
        part = file.relative_to(ROOT).with_suffix("").parts[1]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, part, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                for alias in node.names:
                    yield file, part, [*node.module.split("."), alias.name]


def test_imports_point_down_and_only_from_a_bridge_to_a_peer():
    assert {init.parent.name for init in ROOT.glob("pipeline/*/__init__.py")} < LEVELS.keys()
    for file, part, name in imports():
        assert name[0] not in PEERS or part == "bridges", file
        if name[0] == "pipeline" and name[1] != part and name[1] in LEVELS:
            assert LEVELS[name[1]] < LEVELS.get(part, 0), f"{file} imports {'.'.join(name)}"


def test_no_files_import_each_other_in_a_circle():
    graph = {}
    for file, _, name in imports():
        candidates = (ROOT.joinpath(*name[:length]) for length in (len(name), len(name) - 1))
        files = (f for c in candidates for f in (c.with_suffix(".py"), c / "__init__.py"))
        if name[0] == "pipeline":
            graph.setdefault(file, set()).add(next(f for f in files if f.exists()))
    assert len(graph) > 100
    graphlib.TopologicalSorter(graph).prepare()  # Raises, and names the circle.


def private_names_from_elsewhere(source):
    """Return each ``x._name`` and imported ``_name`` that the module does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    defined = {"_asdict", "_fields", "_replace", "_exit"}  # Public in namedtuple and os.
    used = set()
    for node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            own = ast.unparse(node.value) in ("self", "cls", "super()")
            if not own:
                used.add(node.attr)
            elif isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
    return {name for name in used - defined if name.startswith("_") and not name.endswith("__")}


def test_no_module_touches_the_private_names_of_another():
    assert private_names_from_elsewhere("from a import _b; self._c; d._e") == {"_b", "_e"}
    found = {
        str(file.relative_to(ROOT)): names
        for file in (ROOT / "pipeline").rglob("*.py")
        if (names := private_names_from_elsewhere(file.read_text()))
    }
    assert not found


def public_values():
    """Yield each exported name with its value, and the public members of our classes."""
    for package in sorted(LEVELS.keys() - {"__main__"} | {"errors"}):
        module = importlib.import_module(f"pipeline.{package}")
        for name in module.__all__:
            yield name, (value := getattr(module, name))
            bases = value.__mro__ if inspect.isclass(value) else ()
            for base in (base for base in bases if base.__module__.startswith("pipeline.")):
                members = (member for member in vars(base) if not member.startswith("_"))
                yield from ((f"{name}.{member}", getattr(value, member)) for member in members)


def test_every_public_name_has_a_docstring():
    code = {
        name: value
        for name, value in public_values()
        if callable(value) or isinstance(value, (property, functools.cached_property))
    }
    assert {"Trainer", "Trainer.train", "Compose.in_keys"} < code.keys()
    assert not [name for name, value in code.items() if not inspect.getdoc(value)]


FIRST_STEP = """
import sys
from pipeline.envs import GymEnv, TransformedEnv
from pipeline.transforms import CatFrames, Compose, VecNorm

assert not {"numba", "ray", "matplotlib", "tyro"} & sys.modules.keys()
env = TransformedEnv(GymEnv("CartPole-v1"), Compose(VecNorm(), CatFrames(4, -1)))
print(sys.modules["pipeline"].__file__, env.rollout(3)["observation"].shape[-1])
"""


def test_it_imports_lightly_and_runs_where_kernels_cannot_be_cached(tmp_path):
    package = tmp_path / "pipeline"
    shutil.copytree(ROOT / "pipeline", package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in the place of each cache folder stops even root from writing there.
    for init in package.rglob("__init__.py"):
        init.with_name("__pycache__").touch()
    blocked = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(package / "__pycache__"))
    done = subprocess.run(
        [sys.executable, "-c", FIRST_STEP],
        cwd=tmp_path,
        env=os.environ | blocked | {"NUMBA_CACHE_DIR": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.stdout.split() == [str(package / "__init__.py"), "16"], done.stderr
    assert not list(tmp_path.rglob("*.nbi"))
