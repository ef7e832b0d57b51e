# (2.48 2.52 2.5)x24 is a quiet loss: 72 steps, which fill the windows.
tests:
  - name: a healthy run is left alone
    input:
      loss: 6-0.02x150 (2.9 3.1 3)x50
      lr: 1e-5+1e-5x100 1e-3x200
      nonfinite: 0x300
      amax: {up/input: 1+0.01x300, up/weight: 0.1+0.001x300, up/grad_output: (1e-3 5e-3)x150}
      overflow_ratio: {up/input: 100 1.3x299, up/grad_output: 1e-8 (0.2 9)x149}
      next_overflow_ratio: {up/input: 1x300}
      next_range_bits: {up/input: 17.8x300}
      underflow_fraction: {up/input: (0.02 _)x150, up/grad_output: (0.53 _)x150}
      kurtosis: {up/input: (30 _)x150}
    expect: []

  - name: one bad batch is skipped, and a small bump is not
    input: {loss: (2.48 2.52 2.5)x24 3.5 2.5 2.7 2.5}
    expect: {step: 72, rule: loss-spike, action: skip}

  - name: a hard batch in a noisy run is left alone, but two raised steps in a row are not
    input: {loss: (2.4 2.6 2.5 2.45 2.55)x14 3.4 2.5x4 3.4x2}
    expect: {step: 76, rule: loss-surge, action: skip}

  - name: a blow-up is skipped even before the noise is known
    input: {loss: 11 10.8 10.5 10.1 9.8 70 9.6}
    expect: {step: 5, rule: loss-spike, action: skip}

  - name: a loss near zero may move by multiples of itself
    input: {loss: (0.0010 0.0011 0.0012)x24 0.03x10}
    expect: []

  - name: a negative loss is judged by its size
    input: {loss: (-2.48 -2.52 -2.5)x24 -2.3x8 -1}
    expect: {step: 80, rule: loss-spike, action: skip}

  - name: a divergence is rolled back twice, then stopped
    input: {loss: (2.48 2.52 2.5)x24 9x44}
    expect:
      - {step: 72..115, rule: loss-spike, action: skip}
      - {step: 73..75, rule: loss-surge, action: skip}
      - {step: 77..95, rule: loss-surge, action: skip}
      - {step: 97..115, rule: loss-surge, action: skip}
      - {step: [75, 95], rule: loss-diverged, action: rollback}
      - {step: 115, rule: loss-diverged, action: stop}

  - name: a moderate shift that outlasts two rollbacks becomes the new level
    input: {loss: (2.48 2.52 2.5)x24 (2.8 2.84 2.82)x40}
    expect:
      - {step: [77, 97], rule: loss-shift, action: rollback}
      - {step: 117, rule: loss-shift, action: alert}

  - name: a jump in the rate counts once the loss follows it
    input:
      lr: 1e-3x72 3e-2x5
      loss: (2.48 2.52 2.5)x25 2.82x2
    expect: {step: 76, rule: lr-jump, action: [rollback, lr]}

  - name: each cause has its remedy
    input:
      cause: weights precision precision data transient unknown
      stale_scale: 0 0 1 0 0 0
    expect:
      - {step: 0, rule: cause-weights, action: rollback}
      - {step: 1, rule: cause-precision, action: [skip, bf16]}
      - {step: 3..4, rule: cause-passing, action: skip}

  - name: bad data overrules a rollback
    only: [loss-diverged, cause-passing]
    input:
      loss: (2.48 2.52 2.5)x24 9x4
      cause: _x75 data
    expect:
      - {step: 75, rule: loss-diverged, action: skip}
      - {step: 75, rule: cause-passing, action: skip}
