tests:
  - name: the switch is made once, with 18% of the run left
    first_step: 81990
    input: {loss: 2.5x300}
    expect: {step: 82000, rule: late-switch, action: recipe}

  - name: a run that starts after that step switches at once
    first_step: 90000
    input: {loss: 2.5x5}
    expect: {step: 90000, rule: late-switch, action: recipe}

  - name: the fall in the loss that follows is no incident
    first_step: 81700
    input: {loss: (2.5 2.52 2.49 2.51)x75 (2.46 2.48 2.45 2.47)x50}
    expect: {step: 82000, rule: late-switch, action: recipe}
