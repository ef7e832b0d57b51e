tests:
  - name: each phase starts once
    first_step: 9990
    input: {loss: 2.5x2020}
    expect:
      - {step: 10000, rule: bf16-phase, action: bf16}
      - {step: 12000, rule: fp8-phase, action: fp8}

  - name: a run that starts inside the BF16 phase enters it
    first_step: 11000
    input: {loss: 2.5x5}
    expect: {step: 11000, rule: bf16-phase, action: bf16}

  - name: the stricter overflow limit applies only in the last phase
    only: strict-overflow
    first_step: 11998
    input: {overflow_ratio: 10 10 7 10x4}
    expect:
      - {step: 12001..12003, rule: strict-overflow, action: [skip, rescale]}
      - {step: 12004, rule: strict-overflow, action: [skip, bf16]}

  - name: the stricter underflow limit leaves gradients alone
    only: strict-underflow
    first_step: 12000
    input:
      underflow_fraction: {up/input: 0.3 _ 0.3, down/grad_output: 0.3 _ 0.3}
    expect: {step: 12002, rule: strict-underflow, action: bf16, layers: up}

  - name: a validation loss that keeps rising ends FP8
    only: strict-validation
    first_step: 12000
    input: {val_loss: 2.5 _ 2.6 _ 2.4 _ 2.5 _ 2.6 _ 2.7}
    expect: {step: 12010, rule: strict-validation, action: bf16}
