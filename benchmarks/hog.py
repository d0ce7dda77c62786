"""Another process, which takes the VRAM of GPU 0."""

import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def hog():
    """Yield `leave_free(nbytes)`, which takes all but `nbytes`. With `None` it gives everything back."""
    command = [sys.executable, __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def leave_free(nbytes):
            print(nbytes, file=child.stdin, flush=True)
            answer = child.stdout.readline().strip()
            if answer != "done":
                raise RuntimeError(f"the other process could not take the memory: {answer!r}")

        leave_free(None)
        yield leave_free


def _serve():
    from cuda.bindings import driver

    def check(status, *results):
        if status:
            print(status.name, flush=True)
            sys.exit(1)
        return results

    check(*driver.cuInit(0))
    check(*driver.cuCtxSetCurrent(*check(*driver.cuDevicePrimaryCtxRetain(0))))
    held = ()
    for line in sys.stdin:
        if held:
            check(*driver.cuMemFree(*held))
        free, _ = check(*driver.cuMemGetInfo())
        held = () if line.strip() == "None" else check(*driver.cuMemAlloc(free - int(line)))
        print("done", flush=True)


if __name__ == "__main__":
    _serve()
