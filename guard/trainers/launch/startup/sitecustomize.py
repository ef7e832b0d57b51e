"""Python imports this as it starts: in the script's process, and in those that the script starts.

Lightning and `torch.multiprocessing.spawn` start their other ranks so, and every rank needs a guard.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]

# The script may start the Python of another environment.
if importlib.util.find_spec("fp8guard"):
    from fp8guard.trainers.launch import process

    process.begin()

# The installation may have a module of this name too, which this one has hidden.
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
