"""Hostfiles and `.deepspeed_env`. A stand-in for ssh runs each host's command here; scripts/ssh_hosts.sh uses sshd."""

import json
import os
import signal
import textwrap

import pytest
from commands import Command, assert_all_end, shardwise
from ports import reserved_port

from shardwise import ConfigError
from shardwise.launch.hosts import Host, choose_hosts, read_hostfile
from shardwise.launch.variables import read_variables, variables_for_hosts

STAND_IN = """#!/bin/sh
[ "$1" = -G ] && { echo hostname 127.0.0.1; exit; }
echo "$@" >> ssh.log
while [ "$1" != -- ]; do shift; done
[ "$2" = down ] && { echo "ssh: no route to down" >&2; exit 255; }
cd / && exec env -i PATH="$PATH" HOST="$2" sh -c "$3"
"""


@pytest.fixture
def cluster(tmp_path):
    """The flags and the environment with which a command in `tmp_path` finds the stand-in."""
    (tmp_path / "ssh").write_text(STAND_IN)
    (tmp_path / "ssh").chmod(0o755)
    (tmp_path / "hosts").write_text("a slots=1\nb slots=3\ndown slots=1\n")
    flags = ["--hostfile", "hosts", "--master_port", str(reserved_port())]
    return flags, {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "HOME": str(tmp_path)}


def write_script(folder, body):
    (folder / "train.py").write_text("import json, os, signal, sys, time\n" + textwrap.dedent(body))


def test_the_deepspeed_command_starts_each_host_with_arguments_and_variables_as_text(tmp_path, cluster):
    flags, env = cluster
    text = "a 'b' \"c\"; $(d) `e` $$ * \\ \u00e9"
    (tmp_path / ".deepspeed_env").write_text(f"TEXT={text}\n")
    body = """
        import deepspeed
        names = "HOST RANK WORLD_SIZE CUDA_VISIBLE_DEVICES TEXT NCCL_DEBUG PRIVATE".split()
        os.write(1, json.dumps([*map(os.environ.get, names), deepspeed.__version__, *sys.argv[1:]]).encode() + b"\\n")
    """
    write_script(tmp_path, body)
    command = ["sh", "-c", 'deepspeed "$@"', "sh", *flags, "--exclude", "down@b:1", "train.py", text, "", "--"]
    status, output = shardwise(tmp_path, "alias", *command, env=env | {"NCCL_DEBUG": "WARN", "PRIVATE": "x"})
    assert status == 0 and "its $ is not expanded" in output, output
    assert sorted(json.loads(line) for line in output.splitlines() if line.startswith('["')) == [
        [host, rank, "3", gpus, text, "WARN", None, "0.20.3", f"--local_rank={local}", text, "", "--"]
        for host, rank, gpus, local in [("a", "0", None, 0), ("b", "1", "0,2", 0), ("b", "2", "0,2", 1)]
    ]
    calls = (tmp_path / "ssh.log").read_text()
    assert calls.count("StrictHostKeyChecking=yes") == 2 and "$(d)" not in calls


@pytest.mark.parametrize("ending", ["failure", "Ctrl-C", "cut off"])
def test_no_rank_is_left_behind(tmp_path, cluster, ending):
    flags, env = cluster
    body = """
        signal.signal(signal.SIGINT, lambda *_: (os.write(1, b"interrupted\\n"), sys.exit(0)))
        os.write(1, b"ready\\n")
        while not (os.path.exists("fail") and os.environ["HOST"] == "b"):
            time.sleep(0.02)
        raise KeyError("the real cause")
    """
    write_script(tmp_path, body)
    hosts = "a@b:0" if ending == "failure" else "b:0,1"
    with Command(tmp_path, "run", *flags, "--include", hosts, "train.py", env=env) as job:
        job.wait_for("ready", 2)
        family = job.process.children(recursive=True)
        if ending == "failure":
            (tmp_path / "fail").touch()
            assert job.wait(30) == 1 and "KeyError: 'the real cause'\nb: ended with status 1" in job.output
        elif ending == "Ctrl-C":
            job.process.send_signal(signal.SIGINT)
            assert job.wait(30) == 130 and job.output.count("interrupted") == 2
        else:
            job.process.kill()
        assert_all_end(family)


def test_no_ssh_starts_only_this_machine_s_share(tmp_path, cluster):
    flags, env = cluster
    write_script(tmp_path, "os.write(1, f\"<{os.environ['RANK']} of {os.environ['WORLD_SIZE']}>\".encode())")
    flags = [*flags, "--num_nodes", 2, "--no_ssh", "--master_addr", "127.0.0.1"]
    with (
        Command(tmp_path, "run", *flags, "--node_rank", 0, "train.py", env=env) as first,
        Command(tmp_path, "run", *flags, "--node_rank", 1, "train.py", env=env) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0)
    assert "<0 of 4>" in first.output and all(f"<{rank} of 4>" in second.output for rank in (1, 2, 3))
    assert not (tmp_path / "ssh.log").exists()


@pytest.mark.parametrize(
    ("more", "status", "message"),
    [
        (["--include", "down"], 255, "no route to down\ndown: ssh failed"),
        (["--no_ssh"], 1, "--no_ssh needs --node_rank"),
        (["--no_ssh", "--node_rank", "3"], 1, "there are 3 host(s)"),
        (["--node_rank", "1"], 1, "add --no_ssh"),
        (["--nnodes", "2"], 1, "leave out --nnodes"),
    ],
)
def test_a_job_that_cannot_start_says_why(tmp_path, cluster, more, status, message):
    flags, env = cluster
    found, output = shardwise(tmp_path, "run", *flags, *more, "train.py", env=env)
    assert found == status and message in output, output


def choose(**flags):
    unset = dict.fromkeys(["include", "exclude", "machines", "ranks_each"])
    return choose_hosts([Host("a", 2), Host("off", 0), Host("b", 4)], **unset | flags)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [Host("a", 2), Host("b", 4)]),
        ({"include": "b:3@a@b:1"}, [Host("a", 2), Host("b", 2, (3, 1))]),
        ({"exclude": "a:0,1@b:2"}, [Host("b", 3, (0, 1, 3))]),
        ({"machines": 1, "ranks_each": 1}, [Host("a", 1)]),
    ],
)
def test_flags_choose_hosts_in_the_hostfile_s_order(flags, expected):
    assert choose(**flags) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"include": "c"}, "names 'c', but the hostfile lists a, off, b"),
        ({"exclude": "a:2"}, "slot 2 of a, which has 2"),
        ({"include": "a:0-1"}, "each GPU once"),
        ({"exclude": "a@b"}, "leaves no slot"),
        ({"machines": 3}, "only 2"),
    ],
)
def test_a_choice_that_the_hostfile_cannot_meet_is_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        choose(**flags)


def test_files_are_read_as_people_write_them(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n gpu-1\tslots=8 # new\r\nme@10.0.0.2 slots=4 max_slots=8")
    assert read_hostfile(path) == [Host("gpu-1", 8), Host("me@10.0.0.2", 4)]
    path.write_bytes(
        b"\xef\xbb\xbfA=1\r\n# no\r\n\r\nexport B = 'x #y' # why\r\nC=^lo,a=b#c\r\nD= # none\r\nE=\"\r\nA= 2 #"
    )
    assert read_variables(path) == {"A": "2", "B": "x #y", "C": "^lo,a=b#c", "D": "", "E": '"'}


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_hostfile, b"a slots=1\nb\n", "line 2: expected a line like"),
        (read_hostfile, b"a slots=1 b slots=1", "line 1: expected"),
        (read_hostfile, b"-v slots=1", "line 1: expected"),
        (read_hostfile, b"a slots=1\na slots=2", "a is listed twice"),
        (read_hostfile, b"# none", "lists no host"),
        (read_variables, b"A=1\nsource setup.sh", "line 2: expected NAME=VALUE"),
        (read_variables, "A=1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, read, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read(tmp_path / "file")


def test_the_current_folder_s_variables_win_over_those_at_home(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    (tmp_path / "mine").write_text("NCCL_A=home\nB=home")
    (tmp_path / "job" / "mine").write_text("B=job")
    monkeypatch.chdir(tmp_path / "job")
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "DS_ENV_FILE": "mine", "NCCL_A": "ours"})
    assert variables_for_hosts() == {"NCCL_A": "home", "B": "job", "PYTHONPATH": os.getcwd()}
    os.environ["DS_ENV_FILE"] = "absent"
    with pytest.raises(ConfigError, match="DS_ENV_FILE is absent"):
        variables_for_hosts()
