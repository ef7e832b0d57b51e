# Megatron-LM's checks: a NaN or Inf is fatal, and a tenfold jump is reported.
# Megatron freezes its baseline at the maximum of the first 100 steps. Here it is the maximum of the last
# 10,000, which is the same for a falling loss until step 10,000 and lower after that.

rules:
  # Megatron checks loss and gradients by default, and exits.
  - name: nonfinite
    when: nonfinite or not isfinite(loss)
    action: stop

  # Megatron's constants: 10x, after 100 samples, not fatal. The first test only spares the long window.
  - name: spiky-loss
    when: loss > 10 * previous(loss, 1) and loss > 10 * max(loss, 10000, 100)
    action: alert

  # The same constants.
  - name: large-gradient
    when: grad_norm > 10 * previous(grad_norm, 1) and grad_norm > 10 * max(grad_norm, 10000, 100)
    action: alert
