# Each action once, on a healthy run. None of them may harm it.
extends: default
rules:
  - {name: forced-rescale, when: step == 12, action: rescale}
  - {name: forced-bf16, when: step == 16, action: bf16, bf16: {steps: 5}}
  - {name: forced-rollback, when: step == 26, action: rollback}
  - {name: forced-skip, when: step == 30, action: skip}
  - {name: forced-recipe, when: step == 34, action: recipe, recipe: {steps: 5}}
  - {name: forced-lr, when: step == 44, action: lr, lr: {steps: 3, ramp: 3}}
  - {name: forced-trial, when: step == 52, action: rollback, rollback: {trial: true}}
