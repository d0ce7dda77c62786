"""Both sweeps, whole: `python -m tests.sweeps`."""

import os
import sys

from tests.sweeps import architectures, operators

jobs = ["--jobs", str(min(os.cpu_count(), 8))]
sys.exit(max(operators.main(jobs), architectures.main(jobs)))
