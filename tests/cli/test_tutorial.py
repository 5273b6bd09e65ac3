"""Follow docs/tutorial.md as a reader would: save each titled block as a file, and run each command."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from commands import shardwise

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def run(folder, line):
    program, *arguments = shlex.split(line)
    if program == "shardwise":
        status, output = shardwise(folder, *arguments, env=ON_THE_CPU)
    else:
        assert program == "python"
        command, env = [sys.executable, *arguments], os.environ | ON_THE_CPU
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=200)
        status, output = done.returncode, done.stdout + done.stderr
    assert status == 0, f"{line}\n{output}"
    return output


def test_the_tutorial_ends_with_the_plain_loop_s_weights(tmp_path):
    printed = ""
    for language, title, text in BLOCK.findall((DOCS / "tutorial.md").read_text()):
        if title:
            (tmp_path / title).write_text(text)
        else:
            assert language == "sh"
            printed += "".join(run(tmp_path, line) for line in text.splitlines())
    assert re.findall(r"^step (\d+): .* samples/s", printed, re.MULTILINE) == ["20", "40", "60", "80", "100"]
    assert float(re.search(r"differ by at most (\S+)", printed)[1]) < 1e-4
