"""The flags by which a script is told of its config."""

import argparse


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """`initialize(args=...)` reads the config that `--deepspeed_config` names."""
    group = parser.add_argument_group("Shardwise")
    group.add_argument("--deepspeed", action="store_true", help="For the script's own use.")
    group.add_argument("--deepspeed_config", help="The path of a ds_config.json.")
    group.add_argument("--deepscale", action="store_true", help=argparse.SUPPRESS)
    group.add_argument("--deepscale_config", help=argparse.SUPPRESS)
    return parser
