import json
import sys

import pytest

from tests.support import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on addresses that is enforced")
def test_damaged_input_is_read_or_refused_with_a_documented_error_in_bounded_time_and_memory():
    child = run_python("-m", "tests.trust.fuzz", 1000)
    assert child.returncode == 0, child.stderr
    endings = json.loads(child.stdout)
    assert endings and all(counts["read"] > 50 and counts["refused"] > 50 for counts in endings.values())
