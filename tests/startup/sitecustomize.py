"""Python imports this in each process that a test starts, which then loads its libraries a fifth sooner."""

import gc

gc.set_threshold(1_000_000)
