# OLMo-core's SkipStepOptimizer: skip a step whose loss or gradient norm is 6 sigma above the last 128.
# Unlike the original, it keeps a NaN out of the window and out of the weights.

budgets:
  skip: {then: alert} # the policy has no rollback

rules:
  # OLMo-core's constants: 6 sigma, 128 steps, active from 64. Skipped values enter the window, so a lasting
  # rise is accepted after a few skips.
  - name: loss-six-sigma
    when: zscore(loss, 128, 64) > 6
    baseline: all
    action: skip

  # The same constants.
  - name: grad-norm-six-sigma
    when: zscore(grad_norm, 128, 64) > 6
    baseline: all
    action: skip

  # A NaN gradient norm fails OLMo-core's test too.
  - name: nonfinite
    when: nonfinite
    action: skip

  # OLMo-core's trainer aborts on a non-finite loss.
  - name: nonfinite-loss
    when: not isfinite(loss)
    action: stop
