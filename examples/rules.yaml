# The default rules, and two of our own. Check a file with: fp8guard rules check rules.yaml
extends: default
rules:
  # A signal of our own, from guard.log(val_loss=...).
  - name: validation-worse
    when: val_loss > 1.2 * previous(val_loss, 1)
    baseline: all
    action: [alert, checkpoint]

  # Stricter than the default `underflow` rule, for the MLPs alone.
  - name: mlp-underflow
    when: underflow_fraction > 0.3
    layers: ["*.mlp.*"]
    tensors: [input]
    for: 2
    action: bf16
