"""A child process for calls that may never return. A thread that hangs in a driver cannot be rescued."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections import deque
from time import monotonic
from typing import Any

_MARK = "aimdo reports: "


def report(message: object) -> None:
    """Send a message from the child to `Child.next`, on a new line: the driver may have printed half of one."""
    print(f"\n{_MARK}{json.dumps(message)}", flush=True)


class Child:
    """A process that calls `function` of `module` with text arguments. Leaving the `with` block kills it."""

    def __init__(self, module: str, function: str, *arguments: str, lifetime: float) -> None:
        """It ends by itself after `lifetime` seconds, in case its parent is killed. Ctrl-C does not reach it."""
        code = (
            f"import faulthandler, json, sys; faulthandler.dump_traceback_later({lifetime}, exit=True); "
            f"sys.path[:] = json.loads(sys.argv[1]); import {module}; {module}.{function}(*sys.argv[2:])"
        )
        self.status: int | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-c", code, json.dumps([os.fspath(each) for each in sys.path]), *arguments],
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._messages: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._other_lines: deque[str] = deque(maxlen=1)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in (each.decode(errors="replace").strip() for each in output):
                if line.startswith(_MARK):
                    self._messages.put(line.removeprefix(_MARK))
                elif line:
                    self._other_lines.append(line[:300])
        self._messages.put(None)

    def next(self, deadline: float) -> Any:
        """Return the next report. Raise `TimeoutError` at `deadline`, or `ChildProcessError` if it exits."""
        try:
            message = self._messages.get(timeout=max(deadline - monotonic(), 0))
            if message is not None:
                return json.loads(message)
            self.status = self._process.wait(1)
        except (queue.Empty, subprocess.TimeoutExpired):
            raise TimeoutError from None
        raise ChildProcessError(": ".join([f"the process ended with status {self.status}", *self._other_lines]))

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the kernel
            self._process.wait(1)
