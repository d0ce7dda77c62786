"""Each contender has a process of its own. This is how `run.py` talks to them, and they to it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def report(measure, **figures):
    print("\nRESULT", json.dumps({"measure": measure, "contender": sys.argv[1], **figures}), flush=True)


def say_ready():
    print("\nREADY", flush=True)


class Contender:
    """All start at once, so that their imports overlap. Only one at a time is told to measure."""

    def __init__(self, script, name, *arguments):
        self.name = name
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, str(Path(__file__).with_name(script)), name, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, text=True, **pipes)

    def ask(self, line="go", until="READY"):
        """Send a line, and return the results up to a line that starts with `until`, or the end."""
        if self._process.poll() is None:
            print(line, file=self._process.stdin, flush=True)
        return self.listen(until)

    def listen(self, until="READY"):
        results = []
        for answer in self._process.stdout:
            if answer.startswith("RESULT"):
                results.append(json.loads(answer.removeprefix("RESULT")))
            if answer.startswith(until):
                return results
        if self._process.wait():
            self._errors.seek(0)
            results.append({"measure": "failure", "contender": self.name, "error": self._errors.read()[-1500:]})
        return results

    def stop(self):
        self._process.communicate()
