"""Run a sweep of tests/sweeps and save its tally. Other arguments, such as `--jobs`, go to the sweep."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import result_files

SWEEPS = {
    "operators-cpu": ["tests.sweeps.operators"],
    "operators-cuda": ["tests.sweeps.operators", "--device", "cuda"],
    "architectures": ["tests.sweeps.architectures"],
}


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("sweep", choices=SWEEPS)
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tally.json"
        command = [sys.executable, "-m", *SWEEPS[options.sweep], *others, "--json", path]
        status = subprocess.call(command, cwd=Path(__file__).parents[1])
        if not path.exists():
            return status
        tally = json.loads(path.read_text())
    gpu = tally["device"] if options.sweep == "operators-cuda" else None
    figures = {key: tally[key] for key in tally if key not in ("device", "torch", "versions", "failures")}
    command = " ".join(["sweeps.py", options.sweep, *others])
    result_files.save(options.out, options.sweep, command, figures, gpu=gpu, failures=tally["failures"])
    return status


if __name__ == "__main__":
    sys.exit(main())
