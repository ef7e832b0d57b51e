# The `numerics` pack, and a policy for the loss: evidence before action.
#
#   The loss is unusual for this run               alert, and let the clipped update land
#   It stays up                                    try a snapshot, and roll back only if that does better
#   That happens under a rising rate, or again     cut the rate for good
#
# To change a threshold, extend this pack and replace its name under `let:`.
extends: numerics

let:
  spike_share: 0.15 # of the level
  spike_sigmas: 10
  rise_share: 0.1
  rise_sigmas: 2.5
  least_rise: 0.05 # a loss near zero moves by multiples of itself
  rate_cut: 3
  most_fp8_attention_logit: 1500

  loss_level: median(loss, 16, 1)
  loss_size: abs(loss_level)
  loss_excess: loss - loss_level
  loss_noise: noise(loss, 64)
  # A median and a MAD collapse on a loss that is skewed or mostly zero, so unusual means beyond the run's own
  # tail. A lasting rise is held against the tail from before it began.
  loss_shoulder: quantile(loss_excess, 256, 0.9, 3)
  loss_tail: quantile(loss_excess, 256, 0.98, 3)
  earlier_loss_tail: fallback(previous(loss_tail, 8), 0)

  spike_bar: greater(spike_share * loss_size, least_rise)
  rise_bar: greater(greater(rise_share * loss_size, least_rise), rise_sigmas * loss_noise)
  loss_is_raised: loss_excess > least_rise and loss_excess > rise_bar and loss_excess > earlier_loss_tail / 2

  # In a steady run, nine steps in ten are within 10% of the level. Hard batches come alone, so there a
  # second step in a row halves the bar. Until the noise is known, only a fourfold loss counts.
  loss_is_steady: loss_shoulder < 0.1 * loss_size
  steady_spike_bar: fallback(greater(spike_sigmas * loss_noise, 4 * loss_shoulder), 3 * loss_size)
  surge_bar: greater(greater(spike_sigmas / 2 * noise(loss, 64, 32), 3 * loss_shoulder), spike_bar)
  loss_surges: loss_excess > surge_bar and previous(loss_excess, 1) > surge_bar
  beyond_the_tail: loss_excess > greater(2 * loss_tail, 1.5 * spike_sigmas * loss_noise)

  # A restart or a cycle of the schedule raises the loss by design, at a rate that the run has borne before.
  rate_growth: fallback(lr / min(lr, 32, 1), 1)
  rate_over_trusted: fallback(lr / trusted_lr, inf)
  rate_is_new: rate_over_trusted > 1
  rate_has_returned: rate_growth > 1.2 and not rate_is_new

  recent_best_loss: min(loss_level, 32, 32)
  loss_climb: median(loss, 8) - recent_best_loss
  climb_bar: 0.2 * recent_best_loss
  long_loss_level: median(loss, 64, 64)
  best_loss_level: min(long_loss_level, 2000, 1)
  slow_loss_rise: median(loss, 32, 32) - best_loss_level

rules:
  # With `replay` every spike is diagnosed, and the rules on `cause` act on what that finds.
  - name: loss-spike
    when: >-
      loss_excess > spike_bar
      and (beyond_the_tail or ((loss_excess > steady_spike_bar or loss_surges) and loss_is_steady))
    baseline: all
    action: alert
    alert: {every: 300}

  # `loss-spike` covers this one. The `strict` pack turns it on.
  - name: loss-surge
    when: loss_surges
    action: skip
    enabled: false

  # Updates land while a rise is young, because the snapshot can undo them.
  - name: loss-shift
    when: loss_is_raised and not rate_has_returned
    for: 6
    baseline: all
    action: rollback
    rollback: {trial: true}
    cooldown: 4

  # A doubled loss is tried sooner, and from the first step, before the noise is known.
  - name: loss-diverged
    when: >-
      loss_excess > greater(loss_size, 0.5)
      and loss_excess > greater(8 * fallback(loss_noise, 0), earlier_loss_tail)
    for: 3
    action: rollback
    rollback: {trial: true}
    cooldown: 4

  # A noisy run that diverges over twenty steps drags its level along, and has no one step that stands out.
  # Under a rate that is not rising the loss must grow by half, since some objectives climb by themselves.
  - name: loss-climb
    when: >-
      loss_climb > greater(climb_bar, least_rise)
      and loss_climb > greater(rise_sigmas * loss_noise, fallback(previous(loss_tail, 16), 0))
      and (rate_growth > 1.05 or loss_climb > 2.5 * climb_bar)
      and recent_best_loss > 0 and not rate_has_returned
    for: 2
    baseline: all
    action: rollback
    rollback: {trial: true, min_steps_back: 16} # the newest snapshot may be from within the climb
    cooldown: 16

  # Too slow for any snapshot to be from before it. Low precision often fails this way.
  - name: loss-rising
    when: >-
      slow_loss_rise > greater(0.05 * abs(best_loss_level), least_rise)
      and slow_loss_rise > greater(rise_sigmas * loss_noise, loss_shoulder)
    for: 8
    baseline: all
    action: alert
    cooldown: 1000

  # A rollback alone would meet the same rate again, so the old rate becomes a ceiling for a while.
  - name: lr-jump
    when: lr > 4 * median(lr, 64) and rate_is_new and loss_excess > rise_bar
    for: 2
    action: [rollback, lr]
    rollback: {trial: true}
    lr: {ceiling: "median(lr, 64)", steps: 50, ramp: 100}
    cooldown: 100

  # The run has proved that it cannot bear this rate. `fp8guard ctl DIR restore-lr` undoes the cut.
  - name: rate-too-high
    when: divergences > 1 or (divergences > 0 and diverged_lr > trusted_lr)
    action: lr
    lr: {ceiling: diverged_lr / rate_cut, steps: never}

  # With `replay`. A wide gap is proof at once. A narrow one must show on three batches.
  - name: cause-weights
    when: cause == "weights" and (nonfinite or not rate_has_returned)
    action: rollback
    rollback: {trial: true}

  # A model can come to rely on clipping. A spike that begins with a switch undoes the switch, before
  # any rule rolls back.
  - name: bf16-backfired
    when: bf16_age <= 3 and loss_excess > greater(spike_bar, 8 * loss_noise)
    for: 3
    action: fp8

  # Heads whose logits run away stop learning, and no rollback helps. Healthy runs on an H100 stayed under 70.
  # The clip then stays on, until `fp8guard ctl DIR stop-clipping`.
  - name: attention-runaway
    when: attention_logits_have_grown
    for: 2
    baseline: all
    action: clip-attention
    cooldown: 1000

  # FP8 rounds queries and keys by up to 6%, which moves logits of this size by several units, so that the
  # softmax picks other keys. On an H100 the loss turned upward at about twice this size, and BF16 cured it.
  # A clip that works keeps logits far below it.
  - name: fp8-attention-logits
    when: fp8_attention_logit > most_fp8_attention_logit
    for: 2
    action: bf16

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
