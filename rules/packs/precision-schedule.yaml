# FP8, then a BF16 phase, then FP8 under stricter rules, all on top of the default pack.
# The phases change at steps 10,000 and 12,000. Copy this file and put in your own.

extends: default

rules:
  # A range and not one step, so that a run that starts inside the phase enters it. The cooldown outlasts
  # any run, so the rule fires once.
  - name: bf16-phase
    when: 10000 <= step < 12000
    action: bf16
    bf16: {steps: never}
    cooldown: 1000000000

  # Fires once, like the rule above, and leaves later BF16 switches alone.
  - name: fp8-phase
    when: step >= 12000
    action: fp8
    cooldown: 1000000000

  # Healthy casts exceed the range up to 3.5x, so 8x is safe. With `most_recent` scaling they reach 9x:
  # disable this rule there.
  - name: strict-overflow
    when: step >= 12000 and overflow_ratio > 8
    action: [skip, rescale]
    escalate: {after: 3, within: 100, to: [skip, bf16]}

  # Healthy activations lose under 2% of their elements, even at a high learning rate. Gradients lose far
  # more without harm, so they are left to the default pack.
  - name: strict-underflow
    when: step >= 12000 and underflow_fraction > 0.2
    tensors: [input, weight]
    for: 2
    action: bf16

  # One rise is noise. Three running, each 1% above the recent best, are a trend, and BF16 rules out FP8 as
  # its cause.
  - name: strict-validation
    when: step >= 12000 and val_loss > previous(val_loss, 1) and val_loss > 1.01 * min(val_loss, 8, 1)
    for: 3
    baseline: all
    action: bf16
    bf16: {steps: never}
