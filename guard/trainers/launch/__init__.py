"""`fp8guard run`: start a script in a Python that guards each trainer as the script begins to train it.

The command replaces itself with that Python, so arguments, signals and the exit code are the script's own.
Nothing here imports torch or a trainer before the script does.
"""
