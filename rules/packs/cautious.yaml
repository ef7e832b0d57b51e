# Only alerts and skips: it never changes a scale, a precision or a learning rate, and never rolls back.

budgets:
  # Skipping cannot be endless and this pack may do nothing stronger, so the updates then land, with an
  # alert. Set `then: stop` to end such a run instead.
  skip: {then: alert}

rules:
  # One NaN or Inf update destroys the weights, so there is no threshold to choose.
  - name: nonfinite
    when: nonfinite or not isfinite(loss)
    action: skip

  # Healthy casts saturate on most steps, but by less than 10x even with `most_recent` scaling.
  - name: overflow
    when: overflow_ratio > 16
    action: skip

  # A scale 1,000 times too small wastes ten bits: the mark of a poisoned history. Skipping does not mend
  # it. Waiting for three steps passes over the first cast, which runs at scale 1.
  - name: stale-scale
    when: overflow_ratio < 1e-3 and amax > 0
    for: 3
    action: alert
    cooldown: 200

  # Gradients lost up to 53% of their elements in healthy runs at a high learning rate, without harm.
  - name: underflow
    when: underflow_fraction > 0.6
    for: 2
    action: alert
    cooldown: 200

  # 15% passes over quiet runs' small bumps, and 8 sigma over noisy runs' hard batches.
  - name: loss-spike
    when: loss > 1.15 * median(loss, 16) and loss > median(loss, 16) + 8 * noise(loss, 64)
    action: alert
    cooldown: 20

  # One rise is noise. Three running, each 1% above the recent best, are a trend.
  - name: validation-rising
    when: val_loss > previous(val_loss, 1) and val_loss > 1.01 * min(val_loss, 8, 1)
    for: 3
    baseline: all
    action: alert

  # These flags are 0 or 1, and any of them means that the guard sees less than you think.
  - name: blind
    when: fp8_inactive or hooks_silent or scales_frozen
    action: alert
    cooldown: 1000

  # Also a flag. Only a rollback cures it, which this pack leaves to you.
  - name: corrupt-state
    when: corrupt_state
    action: alert
    cooldown: 200
