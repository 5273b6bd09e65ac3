"""The environment variables that go with a job to other machines."""

import os
import re
import sys
from pathlib import Path

from shardwise.errors import ConfigError
from shardwise.launch.lines import meaningful_lines

_PASSED_ON = ("GLOO", "MLFLOW", "MV2", "NCCL", "PYTHON", "TORCH_", "UCX")
_ASSIGNMENT = re.compile(r"""(?:export\s+)?([^\s=\0]+)\s*=(?:\s*(["']))?([^\0]*?)(?(2)\2)(?:\s+#.*)?""")


def variables_for_hosts() -> dict[str, str]:
    """Some of ours, then those in `.deepspeed_env` of the home folder, then of the current one."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    chosen = os.environ.get("DS_ENV_FILE")
    candidates = dict.fromkeys(folder / (chosen or ".deepspeed_env") for folder in (Path.home(), Path.cwd()))
    files = [path for path in candidates if path.exists()]
    if chosen and not files:
        raise ConfigError(f"DS_ENV_FILE is {chosen}, but there is no such file here or in the home folder")
    for path in files:
        variables |= read_variables(path)
    # Scripts written for DeepSpeed's launcher count on importing from the folder that it was started in.
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), os.getcwd()]))
    return variables


def read_variables(path: Path) -> dict[str, str]:
    variables = {}
    for where, line in meaningful_lines(path):
        if not (assignment := _ASSIGNMENT.fullmatch(line)):
            raise ConfigError(f"{where}: expected NAME=VALUE")  # the line itself may hold a secret
        name, quote, value = assignment.groups()
        if re.search(r"\$[{(A-Z_]", value):
            print(f"warning: {where}: {name} is passed as written, and its $ is not expanded", file=sys.stderr)
        variables[name] = value if quote else value.strip()
    return variables
