# PaLM's remedy for a loss spike: restart about 100 steps earlier and leave out 200 to 500 batches.
# Dropping batches needs `guard.batches(loader)`. PaLM's spikes were found by eye, so the test for one is ours.

rules:
  # 15% and 8 sigma set a spike apart from batch noise. A rollback this deep is costly, so the spike must last
  # three steps. 300 batches is within PaLM's range. The cooldown lets the restored run show its loss.
  - name: loss-spike
    when: loss > 1.15 * median(loss, 16) and loss > median(loss, 16) + 8 * noise(loss, 64)
    for: 3
    action: rollback
    rollback: {min_steps_back: 100, drop_batches: 300}
    cooldown: 20

  # A NaN never counts as a spike. One is skipped; three within 10 steps mean that the state is damaged.
  - name: nonfinite
    when: nonfinite or not isfinite(loss)
    action: skip
    escalate: {after: 3, within: 10, to: rollback}
    rollback: {min_steps_back: 100, drop_batches: 300}
