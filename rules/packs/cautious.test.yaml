tests:
  - name: a healthy run is left alone
    input:
      loss: 5-0.01x100
      overflow_ratio: 1e-5 (0.5 1.2 9)x33
      amax: 1x100
      underflow_fraction: (0.53 _ _ _)x25
    expect: []

  - name: non-finite steps are skipped, and past the budget only reported
    input: {nonfinite: 0 1x52}
    expect:
      - {step: 1..50, rule: nonfinite, action: skip}
      - {step: 51..52, rule: nonfinite, action: alert}

  - name: a NaN loss is skipped
    input: {loss: 2 nan 2}
    expect: {step: 1, rule: nonfinite, action: skip}

  - name: a poisoned history is skipped once, then reported
    input:
      amax: {up/input: 1 1e6 1x5, down/input: 1x7}
      overflow_ratio: {up/input: 1 1e6 1e-6x5, down/input: 1x7}
    expect:
      - {step: 1, rule: overflow, action: skip, layers: up}
      - {step: 4, rule: stale-scale, action: alert, layers: up}

  - name: underflow on two samples running is reported
    input: {underflow_fraction: 0.7 _ 0.1 _ 0.7 _ 0.7 _ 0.7}
    expect: {step: 6, rule: underflow, action: alert}

  - name: a spike is reported once
    input: {loss: (2.48 2.52 2.5)x10 4 4 2.5}
    expect: {step: 30, rule: loss-spike, action: alert}

  - name: the third rise of the validation loss is reported
    input: {val_loss: 3 _ 2.5 _ 2.6 _ 2.4 _ 2.5 _ 2.6 _ 2.7}
    expect: {step: 12, rule: validation-rising, action: alert}

  - name: flags are reported once
    input: {hooks_silent: 0 1x5, corrupt_state: 0 0 1x4}
    expect:
      - {step: 1, rule: blind, action: alert}
      - {step: 2, rule: corrupt-state, action: alert}
