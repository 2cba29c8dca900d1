"""Every code block of the README and the manual runs, and every link leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL]


def blocks(page, language="python"):
    return list(re.finditer(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_the_code_on_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)  # Tracing looks its globals up there.
    for block in blocks(page):
        padding = "\n" * block.string.count("\n", 0, block.start(1))  # Keeps line numbers true.
        exec(compile(padding + block[1], page, "exec"), vars(script))


# The targets use the running environment, and "make test" is not started from within itself.
MAKE = 'make() { [ "$1" = test ] || command make -o "$VENV/.installed" DEMO="$VENV" "$@"; }\n'


@pytest.mark.parametrize(
    "page",
    [
        README,
        *(pytest.param(page, marks=pytest.mark.slow) for page in MANUAL if blocks(page, "sh")),
    ],
    ids=lambda page: page.name,
)
def test_the_commands_on_a_page_succeed(page, tmp_path):
    for name in "Makefile", "examples":
        (tmp_path / name).symlink_to(ROOT / name)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = MAKE + "".join(block[1] for block in blocks(page, "sh"))
    environment = os.environ | {"PATH": path, "VENV": sys.prefix, "SDL_VIDEODRIVER": "dummy"}
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, check=True, timeout=600)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
