# Failures that leave the amax and the loss looking healthy: wrong arithmetic, and a model that does not learn.
# `numerics` and `default` include this pack. Each finding is one alert, and is journalled while it lasts.
let:
  most_output_error: 0.5
  most_fp8_output_error: 0.25
  most_backward_error: 0.25
  most_fp4_backward_error: 0.6
  most_gradient_replaced: 0.25
  most_gradient_lost: 0.8
  most_fp8_gradient_lost: 0.4
  most_gradient_flushed: 0.45
  most_fp8_gradient_flushed: 0.2
  most_weight_ratio: 30
  most_master_gap: 0.25
  most_update_lost: 0.5
  most_update_ratio: 0.1
  most_attention_logit: 100
  most_expert_share: 0.55
  least_expert_usage: 0.3

  cast_to_8_bits: previous(format_bits, 1) == 8
  # The square of the FP8 gradient's norm over the BF16 one's. Noise turns a gradient, but hardly shortens it.
  gradient_shrank: 1 - 2 * layer_gradient_lost + layer_gradient_error * layer_gradient_error < 0.55
  output_is_wrong: >-
    layer_output_error > most_fp8_output_error and (layer_output_error > most_output_error or cast_to_8_bits)
  gradient_is_flushed: >-
    layer_gradient_flushed > most_fp8_gradient_flushed
    and (format_bits == 8 or layer_gradient_flushed > most_gradient_flushed)
  # A wrong output is the finding if there is one. Its error also shows how coarse a hand-written cast is.
  backward_bar: greater(most_backward_error, 2.5 * fallback(layer_output_error, 0))
  # The last test follows from the first. It is cheaper, and spares a healthy step the others.
  backward_is_wrong: >-
    (fallback(layer_input_gradient_error, 0) > backward_bar or fallback(layer_weight_gradient_error, 0) > backward_bar)
    and (layer_backward_error > most_fp4_backward_error or fallback(previous(format_bits, 1), 8) == 8)
    and layer_backward_error > most_backward_error
  not_one_rank_alone: fallback(layer_rank_error, 0) == 0
  # Pretrained models have logits in the hundreds from the start, so only growth counts.
  attention_logits_have_grown: >-
    layer_attention_logit > most_attention_logit and layer_attention_logit > 8 * min(layer_attention_logit, 64, 2)

x-once: &once
  action: alert
  baseline: all
  cooldown: 1000
  alert: {every: 10000}

rules:
  # Rounding alone gives about 0.04 in FP8 and 0.15 in NVFP4.
  - name: output-wrong
    when: output_is_wrong and not_one_rank_alone
    for: 6
    <<: *once

  # Outside FP8 there is no cast, scale or cached weight left to be wrong.
  - name: cast-broken
    when: output_is_wrong and previous(format_bits, 1) > 0
    for: 6
    baseline: all
    action: bf16
    cooldown: 100

  # Both many zeros and a large error. Healthy casts add under 0.1 in FP8, however many zeros they give.
  - name: gradient-flushed
    when: gradient_is_flushed
    for: 6
    <<: *once

  # Outside FP8 there is no such cast.
  - name: gradient-cast-flushes
    when: gradient_is_flushed
    for: 6
    baseline: all
    action: bf16
    cooldown: 100

  # Rounding alone gives up to 0.12 in FP8. In NVFP4 it gives about 0.17, and 0.45 beside a weight's outliers.
  - name: gradient-wrong
    when: backward_is_wrong and not_one_rank_alone
    for: 6
    <<: *once

  # Likewise for the casts of the backward pass.
  - name: gradient-cast-broken
    when: backward_is_wrong and previous(format_bits, 1) > 0
    for: 6
    baseline: all
    action: bf16
    cooldown: 100

  # It takes the place of the two alerts above, and names the host and the device.
  - name: gpu-wrong
    when: layer_rank_error > 0 and (output_is_wrong or backward_is_wrong)
    for: 2
    <<: *once

  # A loop may drop a step's passes now and then, but not on every step.
  - name: micro-batch-lost
    when: layer_micro_batches_lost > 0
    for: 6
    <<: *once

  # Scaling, clipping and masking leave it at 0.
  - name: gradient-replaced
    when: layer_gradient_replaced > most_gradient_replaced
    for: 6
    <<: *once

  # It is 0 in a healthy run. Some loops update a few weights only on every second or fourth step.
  - name: gradient-leftover
    when: layer_gradient_leftover > 0.01
    for: 6
    <<: *once

  # Six pretrained models reach 4. FP8 codes without their scale give some hundreds, and seldom under 40.
  - name: weight-oversized
    when: layer_weight_ratio > most_weight_ratio
    <<: *once

  # A delayed scale leaves 1 after its first cast.
  - name: scales-stuck
    when: layer_scale_stuck > 0
    <<: *once

  # Behind a zero-initialised layer a gradient is zero for an update or two. Lost weights have their own alert.
  - name: gradient-missing
    when: layer_zero_gradients == 1 and fallback(max(layer_master_gap, 2, 1), 0) <= most_master_gap
    for: 8
    <<: *once

  # A ReLU network loses some channels in good health, and one-hot inputs give zeros from the start.
  - name: gradient-dying
    when: 0.75 < layer_zero_gradients < 1 and layer_zero_gradients > min(layer_zero_gradients, 64, 2) + 0.5
    for: 16
    <<: *once

  # With `replay` and `probe_every`.
  - name: gradient-lost
    when: >-
      ((layer_gradient_lost > most_gradient_lost and (gradient_shrank or cast_to_8_bits))
      or (layer_gradient_lost > most_fp8_gradient_lost and gradient_shrank and cast_to_8_bits))
      and fallback(previous(layer_micro_batches_lost, 1), 0) == 0
    for: 4
    <<: *once

  # Likewise. A pretrained model in NVFP4 has errors above 1 from the start, so only growth counts.
  - name: gradient-error-rising
    when: layer_gradient_error > 0.8 and layer_gradient_error > 2 * median(layer_gradient_error, 64)
    for: 6
    <<: *once

  # With FP32 masters it is 0.
  - name: update-lost
    when: layer_update_lost > most_update_lost
    for: 3
    <<: *once

  # One update shows it, and also hides it: from then on the weight is the master's.
  - name: master-stale
    when: layer_master_error > 0.15
    <<: *once

  # A load that missed the masters parts them from the weights too, but only until the next update.
  - name: master-not-copied
    when: layer_master_gap > most_master_gap
    for: 3
    <<: *once

  # Small models at a high but healthy rate reach 0.07, and more in their first few steps.
  - name: update-too-large
    when: layer_update_ratio > most_update_ratio
    for: 12
    <<: *once

  # Likewise for one update only.
  - name: moments-broken
    when: layer_broken_moments > 0.01 or layer_update_excess > 0.15
    <<: *once

  # The `default` pack clips the heads before this has held four times.
  - name: attention-logits-rising
    when: attention_logits_have_grown
    for: 4
    <<: *once

  # A new router is uneven for a while, and some experts may well stay idle.
  - name: router-collapse
    when: >-
      (layer_expert_share > most_expert_share and layer_expert_usage < 0.75)
      or layer_expert_usage < least_expert_usage
    for: 24
    <<: *once

  # Local SGD and its kin let replicas part on purpose: disable this rule there.
  - name: replicas-differ
    when: replica_mismatch
    <<: *once
