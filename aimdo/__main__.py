import sys

from aimdo.cli import main

sys.exit(main())
