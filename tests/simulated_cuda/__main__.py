"""`python -m tests.simulated_cuda ARGS` is `python ARGS` on the simulated devices."""

import os
import sys

from . import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment())
