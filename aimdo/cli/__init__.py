"""The `aimdo` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import aimdo
from aimdo.cli import simulate
from aimdo.cli.doctor import run as run_doctor
from aimdo.cli.run import run as run_script
from aimdo.util.display import printable


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="aimdo", description="Run PyTorch models larger than GPU memory.")
    parser.add_argument("--version", action="version", version=f"aimdo {aimdo.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="watch two models share too little memory")
    demo.add_argument("--device", help="cuda, cuda:N or cpu (default: the GPU, if there is one)")
    demo.add_argument("--budget", default="512MiB", help="the models are sized to it (default: %(default)s)")
    demo.add_argument("--policy", default="auto", help="a name, module:Class or file.py (default: %(default)s)")
    simulate.add_options(commands.add_parser("simulate", help="compare policies and budgets on a trace"))
    doctor = commands.add_parser("doctor", help="find out what works on this machine, and what to do if not")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    script = commands.add_parser("run", help="run a script, such as ComfyUI, with aimdo as its comfy_aimdo")
    script.add_argument("command_line", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENTS]")
    options = parser.parse_args(arguments)

    if options.command == "run":
        return run_script(options.command_line)
    if ":" in str(getattr(options, "policy", "")):
        sys.path.append(os.getcwd())  # the module may be here, as it may under `python -m aimdo`
    try:
        if options.command == "simulate":
            return simulate.run(options)
        if options.command == "doctor":
            return run_doctor(options.json)
        from aimdo.cli.demo import run

        return run(options.device, options.budget, options.policy)
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        print(f"aimdo: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
