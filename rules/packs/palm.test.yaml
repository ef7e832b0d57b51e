tests:
  - name: a spike of three steps is rolled back
    input: {loss: (2.48 2.52 2.5)x10 4 5 6 2.5x5}
    expect: {step: 32, rule: loss-spike, action: rollback}

  - name: two hard batches are not
    input: {loss: (2.48 2.52 2.5)x10 4 4 2.5x5}
    expect: []

  - name: repeated NaNs are rolled back
    input: {loss: 2.5 nanx4}
    expect:
      - {step: 1..3, rule: nonfinite, action: skip}
      - {step: 4, rule: nonfinite, action: rollback}
