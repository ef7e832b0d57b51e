"""`limited.py DEADLINE SCRIPT ...` runs a script, and at that Unix time prints its stacks and exits.

Each process ends itself, since torchrun's ranks are in no process group that we could signal. The timer
needs no interpreter lock, so it also ends a process that hangs in a driver.
"""

import faulthandler
import os
import runpy
import sys
import time

if __name__ == "__main__":
    _, deadline, *sys.argv = sys.argv
    console = os.dup(2)  # pytest captures the original
    faulthandler.enable(console)
    faulthandler.dump_traceback_later(max(float(deadline) - time.time(), 0.01), exit=True, file=console)
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
