tests:
  - name: after a start at 11, a loss of 100 passes and 111 does not
    input: {loss: 11 2.5x120 111 2.5 100}
    expect: {step: 121, rule: spiky-loss, action: alert}

  - name: gradients are judged from step 100
    input: {grad_norm: 1x50 20 1x49 201}
    expect: {step: 100, rule: large-gradient, action: alert}

  - name: a non-finite step ends the run
    input: {nonfinite: 0 1}
    expect: {step: 1, rule: nonfinite, action: stop}
