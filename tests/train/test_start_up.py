"""Ctrl-C before the command has begun."""

import signal
import subprocess
import sys

import pytest

# What the installed ``pipeline`` script does.
SCRIPT = "import sys; from pipeline.__main__ import run; sys.exit(run())"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("start", [["-m", "pipeline"], ["-c", SCRIPT]], ids=["module", "script"])
def test_ctrl_c_while_torch_is_imported_exits_with_130_and_says_nothing(start):
    command = [sys.executable, "-X", "importtime", *start, "train", "--help"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        # The pipe is too small for all of the report, so the imports cannot finish meanwhile.
        next(line for line in process.stderr if "torch" in line)
        process.send_signal(signal.SIGINT)
        said = [line for line in process.stderr if not line.startswith("import time:")]
    assert (process.returncode, said) == (130, [])
