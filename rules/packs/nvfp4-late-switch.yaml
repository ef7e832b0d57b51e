# The default pack, and a planned move from NVFP4 to MXFP8 for the end of the run. Set your own length:
#
#   extends: nvfp4-late-switch
#   let: {total_steps: 250000}
#
# NVIDIA closed most of NVFP4's loss gap by running the last 18% of a run in higher precision
# (arXiv 2509.25149, appendix D). That lowers the loss, and need not raise benchmark scores.

extends: default

let:
  total_steps: 100000
  switch_at: 0.82 * total_steps

rules:
  # A range and not one step, so that a run that starts later switches too. The cooldown outlasts any run,
  # so the rule fires once, and an operator's `restore-recipe` stands.
  - name: late-switch
    when: step >= switch_at
    action: recipe
    recipe: {to: mxfp8, steps: never}
    cooldown: 1000000000
