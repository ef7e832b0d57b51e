tests:
  - name: healthy values, and large ones that have always been so, are left alone
    input:
      format_bits: {up/weight: 4x80}
      layer_output_error: {up/weight: 0.3x80}
      layer_zero_gradients: {up/weight: 1x3 0.9x77}
      layer_gradient_error: {up/weight: 1.3x80}
      layer_gradient_lost: {up/weight: 0.9x80}
      layer_update_lost: {up/weight: 0.2x80}
      layer_update_ratio: {up/weight: 0.2x3 0.04x77}
      layer_attention_logit: {up/weight: 600+5x80}
      layer_expert_share: {up/weight: 0.9x10 0.5x70}
      layer_expert_usage: {up/weight: 0.3x10 0.5x70}
    expect: []

  - name: a wrong output moves an FP8 layer, and only alerts for a plain one
    input:
      format_bits: {up/weight: 8 _x6}
      layer_output_error: {up/weight: _ 0.3x6, head/weight: _ 0.6x6}
    expect:
      - {step: 6, rule: output-wrong, action: alert, layers: [head, up]}
      - {step: 6, rule: cast-broken, action: bf16, layers: up}

  - name: a cast that flushes gradients moves the layer, and NVFP4 may lose more
    input:
      format_bits: {up/grad_output: 8x9, down/grad_output: 4x9}
      layer_gradient_flushed: {up/grad_output: 0.3x9, down/grad_output: 0.3x9}
    expect:
      - {step: 5, rule: gradient-flushed, action: alert, layers: up}
      - {step: 5, rule: gradient-cast-flushes, action: bf16, layers: up}

  - name: a buffer that is never empty, unlike one that is emptied on every fourth step
    input: {layer_gradient_leftover: {up/weight: 0.5x12, head/weight: (0 0.5x3)x3}}
    expect: {step: 5, rule: gradient-leftover, action: alert, layers: up}

  - name: weights without their scale, scales that stay at 1, and moments that a format rounds
    input: {layer_weight_ratio: 800 _ _, layer_scale_stuck: _ 8 9, layer_update_excess: 0 0 0.3}
    expect:
      - {step: 0, rule: weight-oversized, action: alert}
      - {step: 1, rule: scales-stuck, action: alert}
      - {step: 2, rule: moments-broken, action: alert}

  - name: weights that stay away from their masters are one finding
    input: {layer_master_gap: 1 0 1x12, layer_zero_gradients: 0 0 1x12}
    expect: {step: 4, rule: master-not-copied, action: alert}

  - name: a wrong backward product moves an FP8 layer, and only alerts for a plain one
    input:
      format_bits: {up/weight: 8 _x6, down/weight: 4 _x6}
      layer_input_gradient_error: {up/weight: _ 0.3x6, down/weight: _ 0.3x6}
      layer_weight_gradient_error: {head/weight: _ 0.3x6}
      layer_backward_error: {up/weight: _ 0.3x6, down/weight: _ 0.3x6, head/weight: _ 0.3x6}
    expect:
      - {step: 6, rule: gradient-wrong, action: alert, layers: [head, up]}
      - {step: 6, rule: gradient-cast-broken, action: bf16, layers: up}

  - name: a wrong output is the finding, though it spoils the gradients too
    input: {layer_output_error: 0.6x8, layer_input_gradient_error: 0.7x8, layer_backward_error: 0.7x8}
    expect: {step: 5, rule: output-wrong, action: alert}

  - name: the optimizer does not get the sum of the gradient's parts
    input: {layer_micro_batches_lost: 0.125x8, layer_gradient_replaced: 0 0.9x7}
    expect:
      - {step: 5, rule: micro-batch-lost, action: alert}
      - {step: 6, rule: gradient-replaced, action: alert}

  - name: a right backward product ends a streak
    input: {layer_weight_gradient_error: (0.6 0.1)x8, layer_backward_error: (0.6 0.1)x8}
    expect: []

  - name: a sample of the casts alone does not
    input: {format_bits: 8x12, layer_input_gradient_error: (_ 0.6)x6, layer_backward_error: (_ 0.6)x6}
    expect:
      - {step: 11, rule: gradient-wrong, action: alert}
      - {step: 11, rule: gradient-cast-broken, action: bf16}

  - name: a product is wrong on one rank alone
    input: {layer_weight_gradient_error: 0.6x9, layer_backward_error: 0.6x9, layer_rank_error: 0x3 0.6x6}
    expect: {step: 4, rule: gpu-wrong, action: alert}

  - name: no gradient
    input: {layer_zero_gradients: 1x20}
    expect: {step: 7, rule: gradient-missing, action: alert}

  - name: channels die
    input: {layer_zero_gradients: 0.1x4 0.8x20}
    expect: {step: 19, rule: gradient-dying, action: alert}

  - name: four probes in a row lack the gradient
    input: {layer_gradient_lost: (0.9 _ _)x5, layer_gradient_error: (0.95 _ _)x5}
    expect: {step: 9, rule: gradient-lost, action: alert}

  - name: the gradient's error grows
    input: {layer_gradient_error: 0.3x10 1.1x7}
    expect: {step: 15, rule: gradient-error-rising, action: alert}

  - name: updates are lost
    input: {layer_update_lost: 0.8x10}
    expect: {step: 2, rule: update-lost, action: alert}

  - name: updates are too large
    input: {layer_update_ratio: 0.2x14}
    expect: {step: 11, rule: update-too-large, action: alert}

  - name: one reading is enough for the state after a load, and for replicas
    input: {layer_broken_moments: 0.3 0 0, layer_master_error: 0 0.9 0, replica_mismatch: 0 0 1}
    expect:
      - {step: 0, rule: moments-broken, action: alert}
      - {step: 1, rule: master-stale, action: alert}
      - {step: 2, rule: replicas-differ, action: alert}

  - name: logits grow
    input: {layer_attention_logit: 5x4 150x6}
    expect: {step: 7, rule: attention-logits-rising, action: alert}

  - name: a router collapses onto one of few experts, or a few of many
    input:
      layer_expert_share: {few/weight: 0.7x30, many/weight: 0.125x30}
      layer_expert_usage: {few/weight: 0.55x30, many/weight: 0.05x30}
    expect: {step: 23, rule: router-collapse, action: alert, layers: [few, many]}
