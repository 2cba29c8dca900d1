"""The package as a whole: its layers, its public names, and what importing it needs."""

import ast
import functools
import graphlib
import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PUBLIC_NAMES = Path(__file__).with_name("public_names.txt")

# A package may import those on lower levels. The modules at the top of pipeline/ are level 0.
LEVELS = {"specs": 1, "engine": 2, "transforms": 3, "envs": 4}
LEVELS |= {"models": 5, "objectives": 5, "data": 5, "train": 6, "testing": 6, "__main__": 7}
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


def test_imports_point_down_and_never_to_a_peer():
    assert {init.parent.name for init in ROOT.glob("pipeline/*/__init__.py")} < LEVELS.keys()
    for file, part, name in imports():
        assert name[0] not in PEERS, file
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


def signature(function):
    full = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in full.parameters.values()]
    return str(full.replace(parameters=parameters, return_annotation=full.empty))


def describe(name, value):
    if not inspect.isclass(value):
        yield f"{name}{signature(value)}"
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("pipeline.")]
    builds = any("__init__" in vars(base) for base in ours)
    yield f"{name}{signature(value.__init__) if builds else ''}".replace("(self, ", "(")
    parent = next((base for base in ours[1:] if base.__name__ in exported(base)), None)
    if parent:
        yield f"{name} is a {parent.__name__}"
    inherited = members(parent) if parent else set()
    yield from (f"{name}.{member}" for member in members(value) - inherited)


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("pipeline.")]
    found = {name: getattr(cls, name) for base in ours for name in vars(base) if name[0] != "_"}
    return {
        name + (signature(entry) if inspect.isfunction(entry) or inspect.ismethod(entry) else "")
        for name, entry in found.items()
    }


def exported(cls):
    return importlib.import_module(".".join(cls.__module__.split(".")[:2])).__all__


def public_names():
    lines = set()
    for package in LEVELS.keys() - {"__main__"} | {"errors"}:
        module = importlib.import_module(f"pipeline.{package}")
        for name in module.__all__:
            lines.update(describe(f"{package}.{name}", getattr(module, name)))
    # A released line stays true when some of its required arguments can also be left out.
    for released in PUBLIC_NAMES.read_text().splitlines():
        same_or_optional = re.sub(r"(?<=\w)(?=,|\\\))", "(=None)?", re.escape(released))
        if any(re.fullmatch(same_or_optional, line) for line in lines):
            lines.add(released)
    return sorted(lines)


def test_the_public_names_and_signatures_are_those_on_the_list():
    """A line may be added, or gain an optional argument. Any other change breaks users' code.

    To write the list again, run ``python -m tests.test_package``.
    """
    assert public_names() == PUBLIC_NAMES.read_text().splitlines()


def test_every_public_name_has_a_docstring():
    missing = []
    for line in PUBLIC_NAMES.read_text().splitlines():
        package, *names = re.match(r"[\w.]+", line)[0].split(".")
        value = functools.reduce(getattr, names, importlib.import_module(f"pipeline.{package}"))
        is_code = callable(value) or isinstance(value, (property, functools.cached_property))
        if is_code and not inspect.getdoc(value):
            missing.append(line)
    assert not missing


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


if __name__ == "__main__":
    PUBLIC_NAMES.write_text("\n".join(public_names()) + "\n")
