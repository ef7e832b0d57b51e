# For steady pretraining, where any high loss is suspect: it skips spikes, and rolls back a lasting rise
# with no trial. It can stop a healthy run whose data changes. Announce changes with guard.expect_change.
extends: default

let:
  strict_level: median(loss, 16)
  strict_noise: noise(loss, 64)
  settled_noise: noise(loss, 64, 32) # the first 32 steps measure the noise poorly
  # No rise under 0.05 counts, since a loss near zero moves by multiples of itself.
  moderate_margin: greater(0.1 * abs(strict_level), 0.05)
  spike_margin: greater(0.15 * abs(strict_level), 0.05)
  severe_margin: greater(greater(abs(strict_level), 0.5), 16 * strict_noise)

rules:
  # One step. Hard batches of a healthy run reach +50%, but seldom 15 sigma. The second test covers the
  # first steps, when the noise is not yet known.
  - name: loss-spike
    when: >-
      loss > strict_level + greater(spike_margin, 15 * strict_noise)
      or (loss > 4 * median(loss, 16, 4) and loss > 4 * greater(abs(max(loss, 64, 4)), 0.25))
    action: skip

  # Hard batches come alone, so a second step lowers the bar.
  - name: loss-surge
    when: loss > strict_level + greater(spike_margin, 5 * settled_noise)
    for: 2
    action: skip

  # Still doubled after four dropped updates. The cooldown outlasts a short run of bad data. If two
  # snapshots do no better, a person must look.
  - name: loss-diverged
    when: loss > strict_level + severe_margin
    for: 4
    action: rollback
    cooldown: 20
    escalate: {after: 2, within: 100, to: stop}

  # A moderate rise that lasts. If it outlasts two rollbacks, it becomes the new level. The last test leaves
  # severe rises to `loss-diverged`, with an overlap so that a loss on the border cannot break both streaks.
  - name: loss-shift
    when: >-
      loss > strict_level + greater(moderate_margin, 2.5 * strict_noise)
      and (loss > strict_level + 2.5 * settled_noise or loss > strict_level + 5 * strict_noise)
      and loss < strict_level + 1.2 * severe_margin
    for: 6
    action: rollback
    cooldown: 20
    escalate: {after: 2, within: 100, to: alert, rebase: true}

  # A rollback alone would meet the same rate again, so the old rate becomes a ceiling for a while.
  - name: lr-jump
    when: lr > 4 * median(lr, 64) and loss > strict_level + greater(moderate_margin, 3 * strict_noise)
    for: 2
    action: [rollback, lr]
    lr: {ceiling: "median(lr, 64)", steps: 50, ramp: 100}
    cooldown: 100

  # One batch is proof enough here.
  - name: cause-weights
    when: cause == "weights"
    action: rollback

  # The weights are sound, so this overrules a rollback.
  - name: cause-passing
    when: cause == "data" or cause == "transient"
    action: skip

  - {name: loss-climb, enabled: false}
  - {name: loss-turned, enabled: false}
  - {name: loss-rising, enabled: false}
  - {name: rate-too-high, enabled: false}
