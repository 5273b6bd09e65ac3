"""`import deepspeed` under the alias. Each script gets a new interpreter, since the alias cannot be taken back."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from commands import shardwise

from shardwise.integrations.alias.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint


def python(folder, body, path=()):
    (folder / "script.py").write_text(textwrap.dedent(body))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([*map(str, path), os.environ["PYTHONPATH"]])}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=folder, env=env, capture_output=True, text=True, timeout=200
    )
    return done.returncode, done.stdout + done.stderr


@pytest.fixture
def installed(tmp_path):
    """A folder in which another `deepspeed` is installed."""
    site = tmp_path / "site"
    (site / "deepspeed" / "inference").mkdir(parents=True)
    (site / "deepspeed" / "__init__.py").write_text("__version__ = '0.1'")
    (site / "deepspeed" / "inference" / "__init__.py").touch()
    (site / "deepspeed-0.1.dist-info").mkdir()
    (site / "deepspeed-0.1.dist-info" / "METADATA").write_text("Name: deepspeed\nVersion: 0.1\n")
    return site


@pytest.mark.parametrize("beside_another", [False, True])
def test_the_alias_answers_for_the_package_and_explains_what_it_lacks(tmp_path, installed, beside_another):
    body = """
        import importlib.metadata, importlib.util, sys
        import shardwise
        shardwise.as_deepspeed()
        shardwise.as_deepspeed()
        import deepspeed
        assert importlib.util.find_spec("deepspeed") and not hasattr(deepspeed, "init_inference")
        assert "torch" not in sys.modules
        print(deepspeed.__version__, importlib.metadata.version("deepspeed"))
        for line in ["deepspeed.init_inference", "import deepspeed.inference", "import deepspeed.utils.nonesuch"]:
            try:
                exec(line)
            except (AttributeError, ImportError) as error:
                print(error)
    """
    status, output = python(tmp_path, body, [installed] * beside_another)
    assert status == 0, output
    versions, *errors = output.splitlines()
    assert versions == "0.20.3 0.20.3"
    for error, name in zip(errors, ["init_inference", "inference", "utils.nonesuch"], strict=True):
        assert f"Shardwise does not offer deepspeed.{name};" in error


def test_the_alias_is_opt_in_and_says_when_it_comes_too_late(tmp_path, installed):
    body = """
        import shardwise
        shardwise.add_config_arguments, shardwise.as_deepspeed
        import deepspeed
        print(deepspeed.__version__)
        shardwise.as_deepspeed()
    """
    status, output = python(tmp_path, body, [installed])
    assert status == 1 and output.startswith("0.1\n")
    assert "too late: deepspeed has been imported already" in output


def test_the_launcher_s_alias_reaches_spawned_workers_and_keeps_sitecustomize(tmp_path, installed):
    (installed / "sitecustomize.py").write_text("MARK = 'theirs'")
    body = """
        import multiprocessing, os, sitecustomize
        import deepspeed
        def report(where):
            os.write(1, f"{where} {deepspeed.__version__} {sitecustomize.MARK}\\n".encode())
        if __name__ == "__main__":
            report("rank")
            for method in ("spawn", "forkserver"):
                worker = multiprocessing.get_context(method).Process(target=report, args=(method,))
                worker.start()
                worker.join()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(body))
    env = {"PYTHONPATH": os.pathsep.join([str(installed), os.environ["PYTHONPATH"]])}
    for flags, version in [(["--as-deepspeed"], "0.20.3"), ([], "0.1")]:
        status, output = shardwise(tmp_path, "run", "--nproc", 1, *flags, "train.py", env=env)
        assert status == 0, output
        assert output.splitlines() == [f"{where} {version} theirs" for where in ("rank", "spawn", "forkserver")]


def test_another_launcher_gets_the_alias_and_its_own_flags(tmp_path, installed):
    env = {"PYTHONPATH": os.pathsep.join([str(installed), os.environ["PYTHONPATH"]])}
    code = "import deepspeed, sys; print(deepspeed.__version__, sys.argv[1]); sys.exit(7)"
    assert shardwise(tmp_path, "alias", sys.executable, "-c", code, "--help", env=env) == (7, "0.20.3 --help\n")
    status, output = shardwise(tmp_path, "alias", "train.py")
    assert status == 1 and "put `python`" in output


def test_a_script_written_for_deepspeed_trains_like_one_process(tmp_path):
    config = {"train_batch_size": 8, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    (tmp_path / "ds_config.json").write_text(json.dumps(config))
    script = os.path.join(os.path.dirname(__file__), "..", "helpers", "deepspeed_script.py")
    flags = ["--deepspeed", "--deepspeed_config", "ds_config.json"]
    status, output = shardwise(tmp_path, "run", "--as-deepspeed", "--num_gpus", 2, script, *flags)
    assert status == 0, output
    assert output.count("all checks passed") == 2
    # The script beside the checkpoint runs outside the alias.
    command = [sys.executable, "zero_to_fp32.py", ".", "../plain"]
    subprocess.run(command, cwd=tmp_path / "saves", check=True, timeout=200)
    torch.testing.assert_close(
        torch.load(tmp_path / "plain" / "pytorch_model.bin"),
        get_fp32_state_dict_from_zero_checkpoint(tmp_path / "saves"),
    )
    # Whoever reads what the job pickled needs no alias.
    assert b"deepspeed" not in (tmp_path / "optimizer.pickle").read_bytes()
