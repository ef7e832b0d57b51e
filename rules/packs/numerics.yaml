# Acts only on values that are impossible, and never reads the level of the loss. So it suits any objective,
# reinforcement learning included. It also alerts when the guard cannot see.
extends: checks

let:
  most_overflow: 16
  fewest_range_bits: 8
  # Scales start at 1 and take a few steps to settle. Behind zero-initialised layers tensors grow from nothing
  # by any factor, so for 32 steps those that are still tiny are spared too.
  scale_has_settled: step > 31 or (step > 2 and amax > 0.001)
  # Healthy inputs lose under 2% in FP8. NVFP4 may lose 15 of a block's 16 values when healthy.
  mostly_zeroed: underflow_fraction > 0.95 or (underflow_fraction > 0.6 and format_bits == 8)
  # A smaller share counts after the amax has leapt, under one scale for all, which blurs the rest too.
  blurred_by_outlier: underflow_fraction > 0.08 and isinf(block_size) and amax > 100 * median(amax, 64)
  # Rounding alone adds about 0.03 in FP8 and 0.1 in NVFP4. The plain error stands in where no weight is at hand.
  most_cast_error: 0.15
  cast_error: fallback(weighted_quantization_error, quantization_error)
  output_is_spoilt: cast_error > most_cast_error and (format_bits == 8 or cast_error > 3 * most_cast_error)

rules:
  # A bad batch is cured by dropping its update.
  - name: nonfinite
    when: nonfinite
    action: skip

  # Four in a row may be the data or the state, and a snapshot's loss on the next batches tells which.
  - name: nonfinite-lasting
    when: nonfinite
    for: 4
    action: rollback
    rollback: {trial: if-possible}
    cooldown: 20

  # Their skips spend no budget, since no remedy would help.
  - name: empty-batches
    when: empty_batch
    for: 50
    action: alert
    cooldown: 1000

  # NaN, Inf or absurd values in the weights or the optimizer. No skip undoes that.
  - name: corrupt-state
    when: corrupt_state
    action: rollback

  # Every record amax clips a little: healthy gradients reach 9 times the range under `most_recent`.
  # TE's casts turn an Inf into a finite number under any recipe, so the loss need not show it.
  - name: overflow
    when: (overflow_ratio > most_overflow and scale_has_settled) or isinf(amax)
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
    when: next_range_bits < fewest_range_bits
    action: rescale
    escalate: {after: 4, within: 50, to: bf16}

  # With under 4 bits left this cast has already lost most of its tensor.
  - name: crushed-cast
    when: range_bits < 4 and next_range_bits < fewest_range_bits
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
  # That alone does no harm, as long as the values that survive are the ones that make the output.
  - name: underflow
    when: (mostly_zeroed or blurred_by_outlier) and output_is_spoilt
    tensors: [input, weight]
    for: 2
    action: bf16

  # Healthy gradients can lose half their elements without harm, so only a sudden, near-total loss counts.
  - name: gradient-underflow
    when: underflow_fraction > 0.9 and amax > 1000 * median(amax, 64)
    tensors: [grad_output]
    for: 2
    action: bf16

  # The next three need `replay`. Finite on the last snapshot: go there at once.
  - name: cause-weights
    when: cause == "weights" and nonfinite
    action: rollback

  # Healthy outside FP8, and no scale is to blame: switch the layers that the reruns found.
  - name: cause-precision
    when: cause == "precision" and not stale_scale
    action: [skip, bf16]

  # The weights are sound, so this overrules a rollback. A batch that is merely hard keeps its update.
  - name: cause-passing
    when: cause == "transient" or (cause == "data" and update_dropped)
    action: skip

  # The guard's own view is at stake. Waiting a step spares a warm-up pass.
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
