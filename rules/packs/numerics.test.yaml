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

  - name: no finite loss is any of its business
    input: {loss: (2.48 2.52 2.5)x24 900x300}
    expect: []

  - name: non-finite steps are skipped, and a snapshot is tried
    input: {nonfinite: 0 1x24}
    expect:
      - {step: 1..24, rule: nonfinite, action: skip}
      - {step: [4, 24], rule: nonfinite-lasting, action: rollback}

  - name: a long run of batches without labels is reported
    only: empty-batches
    input: {empty_batch: 1x49 0 1x50}
    expect:
      - {step: 99, rule: empty-batches, action: alert}

  - name: weights loaded without their scales are reported
    input: {scales_stale: 0 1 0}
    expect: {step: 1, rule: scales-stale, action: alert}

  - name: corrupt state is rolled back
    input: {corrupt_state: 0 1}
    expect: {step: 1, rule: corrupt-state, action: rollback}

  - name: an overflow is skipped, and one that lasts leaves FP8
    input:
      overflow_ratio: {up/input: 1x4 100x5, down/input: 1x4 15x5}
      amax: {up/input: 1x4 100x5}
    expect:
      - {step: 4..7, rule: overflow, action: skip, layers: up}
      - {step: 8, rule: overflow, action: [skip, bf16], layers: up}

  - name: a tiny gradient may leap while the run begins, but not later
    input:
      overflow_ratio: {up/grad_output: 1x5 1e4 1x26 1e4}
      amax: {up/grad_output: 1e-6x33}
    expect: {step: 32, rule: overflow, action: skip, layers: up}

  - name: a jump is damage in a weight, but not in an input
    input:
      amax: {up/weight: 0.5x4 1e30, down/input: 0.5x4 50}
    expect: {step: 4, rule: weight-jump, action: rollback, layers: up}

  - name: a poisoned history is mended before a cast suffers
    input: {range_bits: 17 17 17, next_range_bits: 17 -2 17}
    expect: {step: 1, rule: scale-too-small, action: rescale}

  - name: a cast that has suffered is skipped too
    input: {range_bits: 17 -2, next_range_bits: 17 -2}
    expect:
      - {step: 1, rule: scale-too-small, action: rescale}
      - {step: 1, rule: crushed-cast, action: skip}

  - name: a scale that does not follow its amax is reset
    input: {next_overflow_ratio: 1 10 1 10 10}
    expect: {step: 4, rule: scale-frozen, action: rescale}

  - name: an Inf in the history is cleared
    input: {history_max: 3 _ inf}
    expect: {step: 2, rule: history-inf, action: rescale}

  - name: underflow switches a layer when it is heavy, or follows a leap
    input:
      amax: {heavy/input: 1x13, leapt/input: 1x10 1e4x3, mild/input: 1x13}
      underflow_fraction: {heavy/input: 0.7 _ 0.7, leapt/input: _x10 0.1 _ 0.1, mild/input: 0.1x13}
      weighted_quantization_error: {heavy/input: 0.5 _ 0.5, leapt/input: _x10 0.2 _ 0.2, mild/input: 0.2x13}
      format_bits: {heavy/input: 8 _ 8, leapt/input: _x10 8 _ 8, mild/input: 8x13}
      block_size: {heavy/input: inf _ inf, leapt/input: _x10 inf _ inf, mild/input: infx13}
    expect:
      - {step: 2, rule: underflow, action: bf16, layers: heavy}
      - {step: 12, rule: underflow, action: bf16, layers: leapt}

  - name: underflow that leaves the output sound is left alone
    input:
      amax: {gradual/input: 2000x12, leapt/input: 1x10 1e4x2}
      underflow_fraction: {gradual/input: 0.9x12, leapt/input: 0x10 0.97x2}
      quantization_error: {gradual/input: 0.04x12, leapt/input: 0.03x10 0.3x2}
      weighted_quantization_error: {leapt/input: _x11 0.04}
      format_bits: {gradual/input: 8x12, leapt/input: 8x12}
      block_size: {gradual/input: infx12, leapt/input: infx12}
    expect: []

  - name: block scales and NVFP4 are switched only when they no longer contain an outlier
    input:
      amax: {mx/input: 1x10 1e6x2, fp4/input: 1x10 1e6x2, erased/input: 1x10 1e9x2}
      underflow_fraction: {mx/input: 0x10 0.25x2, fp4/input: 0.7x12, erased/input: 0.1x10 0.99x2}
      quantization_error: {mx/input: 0.2x12, fp4/input: 0.2x12, erased/input: 0.1x10 0.9x2}
      format_bits: {mx/input: 8x12, fp4/input: 4x12, erased/input: 4x12}
      block_size: {mx/input: 32x12, fp4/input: 16x12, erased/input: 16x12}
    expect: {step: 11, rule: underflow, action: bf16, layers: erased}

  - name: an Inf that reaches a layer without a stored scale is skipped, and the layer is not blamed
    input: {amax: 1 inf 1, nonfinite_scale: 0 1 0}
    expect: {step: 1, rule: overflow, action: skip}

  - name: gradient underflow counts only after a leap
    input:
      amax: {leapt/grad_output: 1e-3x10 1e3x2, steady/grad_output: 1e-3x12}
      underflow_fraction: {leapt/grad_output: 0x10 0.95x2, steady/grad_output: 0.95x12}
    expect: {step: 11, rule: gradient-underflow, action: bf16, layers: leapt}

  - name: a blind guard says so once
    input:
      fp8_inactive: 1 0 1x8
      hooks_silent: 0 0 1x8
      scales_frozen: 0 0 1x8
      scales_reset: 0 0 1x8
      scale_mismatch: 0 0 1x8
    expect:
      - {step: 3, rule: fp8-inactive, action: alert}
      - {step: 3, rule: hooks-silent, action: alert}
      - {step: 4, rule: scales-frozen, action: alert}
      - {step: 2, rule: scales-reset, action: alert}
      - {step: 2, rule: scale-mismatch, action: alert}

  - name: each cause has its remedy, and a batch that is merely hard has none
    only: [cause-weights, cause-precision, cause-passing]
    input:
      cause: weights weights precision precision data data transient unknown
      nonfinite: 1 0x7
      stale_scale: 0 0 0 1 0x4
      update_dropped: 1x5 0x3
    expect:
      - {step: 0, rule: cause-weights, action: rollback}
      - {step: 2, rule: cause-precision, action: [skip, bf16]}
      - {step: [4, 6], rule: cause-passing, action: skip}
