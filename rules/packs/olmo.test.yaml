tests:
  - name: 7 sigma is skipped and 5 sigma is not
    input:
      loss: (2.4 2.6)x32 3.2
      grad_norm: (0.9 1.1)x32 1.5
    expect: {step: 64, rule: loss-six-sigma, action: skip}

  - name: nothing is skipped before 64 steps
    input: {loss: (2.4 2.6)x31 2.4 9}
    expect: []

  - name: a lasting rise is accepted after four skips
    input: {loss: (2.4 2.6)x64 8x20}
    expect: {step: 128..131, rule: loss-six-sigma, action: skip}

  - name: a NaN gradient costs one skip and does not blind the window
    input:
      grad_norm: (0.9 1.1)x32 nan 1 5
      nonfinite: 0x64 1 0 0
    expect:
      - {step: 64, rule: nonfinite, action: skip}
      - {step: 66, rule: grad-norm-six-sigma, action: skip}

  - name: a NaN loss ends the run
    input: {loss: 2 nan}
    expect: {step: 1, rule: nonfinite-loss, action: stop}
