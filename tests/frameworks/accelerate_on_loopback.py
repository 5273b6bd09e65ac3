"""The `accelerate` command, with a store that listens on loopback alone. torch's own would take every address."""

import sys

import accelerate.utils.launch
from accelerate.commands.accelerate_cli import main

from shardwise.launch.loopback import listen_on_loopback

store = listen_on_loopback(0)
accelerate.utils.launch.is_port_in_use = lambda port: False
sys.argv[2:2] = ["--main_process_port", str(store.port)]
main()
