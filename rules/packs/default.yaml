# The cheapest remedy that works, and nothing at all on a healthy run.
rules:
  # A bad batch is cured by dropping its update.
  - name: nonfinite
    when: nonfinite
    action: skip

  # Four in a row point at the state. The cooldown outlasts a short run of bad data.
  - name: nonfinite-lasting
    when: nonfinite
    for: 4
    action: rollback
    cooldown: 20
    escalate: {after: 2, within: 100, to: stop}

  # NaN, Inf or absurd values in the weights or the optimizer. No skip undoes that.
  - name: corrupt-state
    when: corrupt_state
    action: rollback

  # Every record amax clips a little: healthy gradients reach 9 times the range under `most_recent`.
  # Scales start at 1 and take a few steps to settle, so those are left alone. TE's casts turn an Inf
  # into a finite number under any recipe, so the loss need not show it. Behind zero-initialised layers
  # tensors grow from nothing by any factor, so for 32 steps those that are still tiny are spared too.
  - name: overflow
    when: (overflow_ratio > 16 and (step > 31 or (step > 2 and amax > 0.001))) or isinf(amax)
    tensors: [input, grad_output]
    action: skip
    escalate: {after: 4, within: 8, to: [skip, bf16]}

  # An update moves a weight by about the learning rate. A sixteenfold jump to a large value is damage.
  - name: weight-jump
    when: amax > 4 and amax > 16 * previous(amax, 1)
    tensors: [weight]
    action: rollback

  # With under 8 bits between the amax and the smallest value, much of the tensor will round to zero.
  # Acting on the next scale mends a poisoned history before any cast suffers.
  - name: scale-too-small
    when: next_range_bits < 8
    action: rescale
    escalate: {after: 4, within: 50, to: bf16}

  # With under 4 bits left this cast has already lost most of its tensor.
  - name: crushed-cast
    when: range_bits < 4 and next_range_bits < 8
    action: skip

  # Once TE has updated a scale, the last amax fits it exactly or with room. Twice over means it is stuck.
  - name: scale-frozen
    when: next_overflow_ratio > 1.5
    for: 2
    action: rescale
    escalate: {after: 4, within: 50, to: bf16}

  # TE keeps a scale as it is for as long as an Inf stays in the history. Without a stored scale, a
  # broken one is the layer's own fault only if its tensor was finite.
  - name: history-inf
    when: isinf(history_max) or isinf(overflow_ratio) or (nonfinite_scale and isfinite(amax))
    action: rescale
    escalate: {after: 4, within: 50, to: bf16}

  # The scale fits the amax, yet the rest is lost: an outlier that no scale can hold together with it.
  # Healthy inputs lose under 2%. A smaller loss counts only after the amax has leapt, and only under
  # one scale for all, which blurs the rest too. NVFP4 may lose 15 of a block's 16 values when healthy.
  - name: underflow
    when: >-
      underflow_fraction > 0.95
      or (underflow_fraction > 0.6 and format_bits == 8)
      or (underflow_fraction > 0.08 and isinf(block_size) and amax > 100 * median(amax, 64))
    tensors: [input, weight]
    for: 2
    action: bf16

  # Healthy gradients can lose half their elements without harm, so only a sudden, near-total loss counts.
  - name: gradient-underflow
    when: underflow_fraction > 0.9 and amax > 1000 * median(amax, 64)
    tensors: [grad_output]
    for: 2
    action: bf16

  # A model can come to rely on clipping. A spike that begins with a switch undoes the switch, before
  # any rule rolls back.
  - name: bf16-backfired
    when: bf16_age <= 3 and loss > median(loss, 16) + greater(0.15 * abs(median(loss, 16)), 8 * noise(loss, 64))
    for: 3
    action: fp8

  # The loss rules ask for a rise beyond both the level and the step-to-step noise. None counts a rise under
  # 0.05, since a loss near zero moves by multiples of itself.
  #
  # One step. Hard batches of a healthy run reach +50%, but seldom 15 sigma. The second test covers the
  # first steps, when the noise is not yet known.
  - name: loss-spike
    when: >-
      loss > median(loss, 16) + greater(greater(0.15 * abs(median(loss, 16)), 0.05), 15 * noise(loss, 64))
      or (loss > 4 * median(loss, 16, 4) and loss > 4 * greater(abs(max(loss, 64, 4)), 0.25))
    action: skip

  # Hard batches come alone, so a second step lowers the bar, once 32 steps have measured the noise.
  - name: loss-surge
    when: >-
      loss > median(loss, 16) + greater(greater(0.15 * abs(median(loss, 16)), 0.05), 5 * noise(loss, 64, 32))
    for: 2
    action: skip

  # Still doubled after four dropped updates: the weights are at fault. The cooldown outlasts a short
  # run of bad data. If two snapshots do no better, a person must look.
  - name: loss-diverged
    when: >-
      loss > median(loss, 16) + greater(greater(abs(median(loss, 16)), 0.5), 16 * noise(loss, 64))
    for: 4
    action: rollback
    cooldown: 20
    escalate: {after: 2, within: 100, to: stop}

  # A moderate rise that lasts. If trusted weights show it too, it is the data, and becomes the new level.
  # The first 32 steps measure the noise poorly, so they need twice the margin. The last test leaves severe
  # rises to `loss-diverged`, with an overlap so that a loss on the border cannot break both streaks.
  - name: loss-shift
    when: >-
      loss > median(loss, 16) + greater(greater(0.1 * abs(median(loss, 16)), 0.05), 2.5 * noise(loss, 64))
      and (loss > median(loss, 16) + 2.5 * noise(loss, 64, 32) or loss > median(loss, 16) + 5 * noise(loss, 64))
      and loss < median(loss, 16) + 1.2 * greater(greater(abs(median(loss, 16)), 0.5), 16 * noise(loss, 64))
    for: 6
    action: rollback
    cooldown: 20
    escalate: {after: 2, within: 100, to: alert, rebase: true}

  # A jump in the rate is the schedule's business until the loss follows it. Then a rollback alone would
  # meet the same rate again, so the old rate becomes a ceiling for a while.
  - name: lr-jump
    when: >-
      lr > 4 * median(lr, 64)
      and loss > median(loss, 16) + greater(greater(0.1 * abs(median(loss, 16)), 0.05), 3 * noise(loss, 64))
    for: 2
    action: [rollback, lr]
    lr: {ceiling: "median(lr, 64)", steps: 50, ramp: 100}
    cooldown: 100

  # The next three need `replay`. Healthy on the last snapshot: go there at once.
  - name: cause-weights
    when: cause == "weights"
    action: rollback

  # Healthy outside FP8, and no scale is to blame: switch the layers that the reruns found.
  - name: cause-precision
    when: cause == "precision" and not stale_scale
    action: [skip, bf16]

  # The weights are sound, so this overrules a rollback.
  - name: cause-passing
    when: cause == "data" or cause == "transient"
    action: skip

  # The guard's own view is at stake. Three steps spare a warm-up pass.
  - name: fp8-inactive
    when: fp8_inactive
    for: 2
    action: alert
    cooldown: 1000

  # Likewise: no hook has seen a training pass.
  - name: hooks-silent
    when: hooks_silent
    for: 2
    action: alert
    cooldown: 1000

  # Likewise: TE's scale update is not being reached.
  - name: scales-frozen
    when: scales_frozen
    for: 3
    action: alert
    cooldown: 1000

  # The history now describes other weights.
  - name: scales-stale
    when: scales_stale
    action: alert

  # Scales back at 1 in a run that has begun: a checkpoint has lost its FP8 state.
  - name: scales-reset
    when: scales_reset
    action: alert
    cooldown: 1000

  # Ranks that reduce their amax together must hold equal scales.
  - name: scale-mismatch
    when: scale_mismatch
    action: alert
    cooldown: 1000

  # Early warnings. No published threshold is validated, so they only alert, and only on a large, lasting
  # departure from the run's own past.
  - name: amax-rising
    when: amax > 100 and amax > 30 * median(amax, 256, 128)
    tensors: [input]
    for: 8
    action: alert
    cooldown: 1000

  # A normal tensor has kurtosis 3, and a gated MLP's hidden values some tens.
  - name: kurtosis-rising
    when: kurtosis > 500 and kurtosis > 10 * median(kurtosis, 64, 32)
    tensors: [input]
    for: 4
    action: alert
    cooldown: 1000

  # Near 1 while Adam's second moment keeps up. Each sample is of another parameter, hence the four.
  - name: adam-lag
    when: adam_rms > 3
    for: 4
    action: alert
    cooldown: 1000
