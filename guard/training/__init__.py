"""The step loop. `step.py` drives: metrics > consensus > judgement > actions > recording.

`builder.py` constructs every object, and `guard.py` is the public face. All else here is private.
"""
