# (2.48 2.52 2.5)x24 is a quiet loss: 72 steps, which fill the windows.
# No trial can be run here, so each counts as lost.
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

  - name: a loss near zero may move by multiples of itself
    input: {loss: (0.0010 0.0011 0.0012)x24 0.03x10}
    expect: []

  - name: a spike alerts, and a small bump does not
    input: {loss: (2.48 2.52 2.5)x24 3.5 2.5 2.7 2.5}
    expect: {step: 72, rule: loss-spike, action: alert}

  - name: a hard batch in a noisy run is left alone, but two raised steps in a row are not
    input: {loss: (2.4 2.6 2.5 2.45 2.55)x14 3.1 2.5x4 3.1x2}
    expect: {step: 76, rule: loss-spike, action: alert}

  - name: one batch that is a quarter harder is no spike
    input: {loss: (4.9 5.1 5 4.95 5.05)x14 6.35 5}
    expect: []

  - name: a blow-up alerts even before the noise is known
    input: {loss: 11 10.8 10.5 10.1 9.8 70 9.6}
    expect: {step: 5, rule: loss-spike, action: alert}

  - name: a loss that is mostly zero is judged by its own tail
    input: {loss: (0x4 1)x40 0x4 1.5 0x4 5}
    expect: {step: 209, rule: loss-spike, action: alert}

  - name: a negative loss is judged by its size
    input: {loss: (-2.48 -2.52 -2.5)x24 -2.3x8 -1}
    expect: {step: 80, rule: loss-spike, action: alert}

  - name: a doubled loss is tried after three steps, and then accepted
    input: {loss: (2.48 2.52 2.5)x24 9x300}
    expect:
      - {step: 72..74, rule: loss-spike, action: alert}
      - {step: 74, rule: loss-diverged, action: rollback}

  - name: the first steps are guarded too
    only: [loss-diverged]
    input: {loss: 5 12 14 13}
    expect: {step: 3, rule: loss-diverged, action: rollback}

  - name: a moderate rise is tried after six steps, with or without a learning rate
    only: [loss-shift]
    input: {loss: (2.48 2.52 2.5)x24 (2.8 2.5)x8 2.5x16 (2.8 2.84 2.82)x40}
    expect: {step: 109, rule: loss-shift, action: rollback}

  - name: a restart of the schedule may raise the loss
    only: [loss-shift, loss-climb, lr-jump]
    input: {loss: (2.48 2.52 2.5)x24 3.2x20, lr: 1e-5x72 1e-3x20, trusted_lr: 1e-3x92}
    expect: []

  - name: a noisy climb under a rising rate is tried
    only: [loss-climb]
    input: {loss: (1.5 2.3 1.9 2.1 1.7)x10 (2.7 3.5 3.1 3.3 2.9)x3, lr: 1e-3+1e-3x65}
    expect: {step: 58, rule: loss-climb, action: rollback}

  - name: a re-warm to a rate that the guard has never seen may raise it too
    only: [loss-shift, loss-climb, lr-jump, cause-weights]
    input: {loss: (2.48 2.52 2.5)x14 2.5+0.04x20 3.3x40, lr: 1e-5+1e-5x102, trusted_lr: 1e-5x102}
    expect: []

  - name: a loss that turns upward under a tenfold gradient is tried, though it is below its early level
    only: [loss-turned]
    input: {loss: 9-0.3x12 7x3, grad_norm: 1x12 12x3}
    expect: {step: 14, rule: loss-turned, action: rollback}

  - name: gradients that are mostly zero have no tenfold
    only: [loss-turned]
    input: {loss: 0x20 0.5x3, grad_norm: 0x20 1x3}
    expect: []

  - name: a tenfold gradient alone is not
    only: [loss-turned]
    input: {loss: 9-0.3x15, grad_norm: 1x12 12x3}
    expect: []

  - name: a slow rise alerts once
    input: {loss: 2x100 2+0.001x600}
    expect: {step: 224, rule: loss-rising, action: alert}

  - name: a jump in the rate counts once the loss follows it
    input:
      lr: 1e-3x72 3e-2x5
      loss: (2.48 2.52 2.5)x25 2.82x2
    expect: {step: 76, rule: lr-jump, action: [rollback, lr]}

  - name: the rate is cut after a divergence under a rising rate, or after a second
    input:
      divergences: 1 1 2
      diverged_lr: 1e-3 2e-3 1e-3
      trusted_lr: 1e-3x3
    expect: {step: 1..2, rule: rate-too-high, action: lr}

  - name: weights that a rerun blames are tried
    input: {cause: weights unknown}
    expect: {step: 0, rule: cause-weights, action: rollback}

  - name: a spike that begins with a switch undoes it, and a later one does not
    only: [bf16-backfired]
    input:
      loss: (2.48 2.52 2.5)x8 9x3 2.5x3 9x3
      bf16_age: _x24 1+1x9
    expect: {step: 26, rule: bf16-backfired, action: fp8}

  - name: early warnings need a large and lasting rise
    input:
      amax: 5x128 500 5 500x10
      kurtosis: 20x40 900x3 20 900x6
      adam_rms: 1x5 9 1 9x6
    expect:
      - {step: 137, rule: amax-rising, action: alert}
      - {step: 47, rule: kurtosis-rising, action: alert}
      - {step: 10, rule: adam-lag, action: alert}

  - name: logits that have run away start the clip
    only: attention-runaway
    input: {layer_attention_logit: 1 12 40 150 90 150 160 170}
    expect: {step: 6, rule: attention-runaway, action: clip-attention}

  - name: logits that were large from the start do not
    only: attention-runaway
    input: {layer_attention_logit: 300+20x40}
    expect: []

  - name: FP8 attention leaves FP8 only if its logits stay far out of bounds
    input:
      fp8_attention_logit: {held/input: 40 900 2000 60 50, runaway/input: 40 900 2000 _ 3000}
    expect: {step: 4, rule: fp8-attention-logits, action: bf16, layers: runaway}
