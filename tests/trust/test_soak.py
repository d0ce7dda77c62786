import sys

import pytest

from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="its limits on memory are those of glibc")

# Left alone, malloc keeps freed tensors for itself, and gives any thread 64 MiB of addresses whenever it likes.
# The stacks of threads that have ended are kept too.
PLAIN_GLIBC = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "GLIBC_TUNABLES": "glibc.pthread.stack_cache_size=0",
}


@pytest.mark.timeout(0)
@pytest.mark.parametrize("back_end", ["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_threads_spikes_and_another_program_change_no_output_and_leave_nothing(request, back_end, allocator):
    kind, seconds = allocator if back_end == "cuda" else back_end, request.config.getoption("soak")
    child = run_python("-m", "tests.trust.soak", kind, seconds, timeout=seconds + 180, **PLAIN_GLIBC)
    print(child.stdout)
    assert (child.returncode, child.stderr) == (0, ""), child.stderr
