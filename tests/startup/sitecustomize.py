"""Python runs this first in each process that the tests start. It changes only their speed."""

import atexit
import gc
import os

# PyTorch's import makes millions of lasting objects, which the collector would walk again and
# again, and once more on the way out.
gc.set_threshold(50_000)
atexit.register(gc.freeze)
os.fsync = lambda _: None  # no test cuts the power
