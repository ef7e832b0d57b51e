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
  # The noise says little about a loss that is skewed or mostly zero, so unusual also means beyond the run's own
  # tail. It is the tail of 16 steps ago, from before the rise that is being judged.
  loss_tail: quantile(loss_excess, 256, 0.98, 3)
  earlier_loss_tail: fallback(previous(loss_tail, 16), 0)
  loss_is_steady: quantile(loss_excess, 256, 0.9, 3) < 0.1 * loss_size

  # A quiet run's hard batches pass 10 sigma, so a spike of under 40% needs half as many again. Until the noise is
  # known, only a fourfold loss counts.
  noise_bar: >-
    fallback(
      greater(spike_sigmas * loss_noise, lesser(1.5 * spike_sigmas * loss_noise, 0.4 * loss_size)),
      greater(3 * loss_size, 20 * least_rise))
  spike_bar: greater(spike_share * loss_size, least_rise)
  rise_bar: greater(greater(rise_share * loss_size, least_rise), greater(rise_sigmas * loss_noise, earlier_loss_tail / 2))

  # A warm-up, a re-warm or a restart of the schedule raises the loss by design, and older weights then do better.
  rate_is_rising: fallback(lr / min(lr, 32, 1), 1) > 1.05

  loss_turn: loss - min(loss, 16, 4)
  recent_best_loss: min(loss_level, 32, 32)
  long_loss_level: median(loss, 64, 64)
  best_loss_level: min(long_loss_level, 2000, 1)

rules:
  # Hard batches come alone, so a second step in a row lowers the bar. A run that is seldom steady, as with
  # batches sorted by length, must go beyond its tail too. With `replay` every spike is diagnosed, and the rules
  # on `cause` act on what that finds.
  - name: loss-spike
    when: >-
      loss_excess > spike_bar
      and (loss_excess > noise_bar or lesser(loss_excess, previous(loss_excess, 1)) > spike_sigmas / 2 * loss_noise)
      and (loss_is_steady or loss_excess > 2 * loss_tail)
    baseline: all
    action: alert
    alert: {every: 300}

  # Updates land while a rise is young, because the snapshot can undo them.
  - name: loss-shift
    when: loss_excess > rise_bar and not rate_is_rising
    for: 6
    baseline: all
    action: rollback
    rollback: {trial: true}
    cooldown: 4

  # A doubled loss is tried sooner, and from the first step, before the noise is known.
  - name: loss-diverged
    when: >-
      loss_excess > greater(loss_size, 10 * least_rise)
      and loss_excess > greater(8 * fallback(loss_noise, 0), earlier_loss_tail)
    for: 3
    action: rollback
    rollback: {trial: true}
    cooldown: 4

  # A noisy run that diverges over twenty steps drags its level along, and has no one step that stands out.
  - name: loss-climb
    when: >-
      median(loss, 8) - recent_best_loss > greater(recent_best_loss / 2, greater(rise_bar, earlier_loss_tail))
      and recent_best_loss > 0
    for: 2
    baseline: all
    action: rollback
    rollback: {trial: true, min_steps_back: 16} # the newest snapshot may be from within the climb
    cooldown: 16

  # Early in a run, or in a log with few points, the level lags far behind a falling loss. In reinforcement
  # learning most gradients may be zero, hence the quantile.
  - name: loss-turned
    when: >-
      grad_norm >= 10 * quantile(grad_norm, 64, 0.75, 4) > 0
      and lesser(loss_turn, previous(loss_turn, 1))
      > greater(greater(rise_share * loss_size, least_rise), 4 * fallback(loss_noise, 0))
    for: 2
    action: rollback
    rollback: {trial: true}
    cooldown: 16

  # Too slow for any snapshot to be from before it. Low precision often fails this way.
  - name: loss-rising
    when: >-
      median(loss, 32, 32) - best_loss_level
      > greater(greater(0.05 * abs(best_loss_level), least_rise), greater(rise_sigmas * loss_noise, earlier_loss_tail / 2))
    for: 8
    baseline: all
    action: alert
    cooldown: 1000

  # A rollback alone would meet the same rate again, so the old rate becomes a ceiling for a while.
  - name: lr-jump
    when: lr > 4 * median(lr, 64) and lr > fallback(trusted_lr, 0) and loss_excess > rise_bar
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
    when: cause == "weights" and (nonfinite or not rate_is_rising)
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
