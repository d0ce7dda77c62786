"""The `aimdo` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import aimdo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="aimdo", description="Run PyTorch models larger than GPU memory.")
    parser.add_argument("--version", action="version", version=f"aimdo {aimdo.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="watch two models share too little memory")
    demo.add_argument("--device", help="cuda, cuda:N or cpu (default: the GPU, if there is one)")
    demo.add_argument("--budget", default="512MiB", help="the models are sized to it (default: %(default)s)")
    demo.add_argument("--policy", default="auto", help="auto, spread or watermark (default: %(default)s)")
    options = parser.parse_args(arguments)

    from aimdo.cli.demo import run

    try:
        return run(options.device, options.budget, options.policy)
    except (ValueError, RuntimeError) as error:
        print(f"aimdo: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
