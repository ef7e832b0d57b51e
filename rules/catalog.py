"""Every built-in signal and action, one row each.

The rules, the ranks, the record, the metrics, the advice and the manual take what they need from here.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal


@dataclass(frozen=True)
class Signal:
    name: str
    scope: Literal["run", "tensor"]
    meaning: str
    _: KW_ONLY
    sampled: bool = False
    """Measured on a few layers a step, in rotation, and missing on the others."""
    evidence: str = ""
    """For a check of one layer's result: how an alert states its value."""
    per_rank: bool = False
    """Each rank measures its own value, so every step's exchange between ranks has a column for it."""
    across_ranks: Literal["max", "mean", "sum"] = "max"
    spreads: bool = False
    """Other ranks share the damage that it shows, so the rank with the worst value need not be its source."""
    is_cause: bool = False
    """While it is up, whatever else is wrong follows from it."""
    worst: Literal["high", "low"] = "high"
    user_may_log: bool = False
    """A value given to `guard.log` takes the place of the guard's own. Otherwise the name is refused."""
    blindness: str = ""
    """For a flag that means the guard cannot see: the banner's text. It alerts whatever the rules say."""
    hint: str = ""
    """For a flag: what the console adds while it is up."""
    symptom: str = ""
    """How an explanation opens when this signal has gone the worse way. The tensors follow, after "in"."""
    advice: str = ""
    """What to change after an incident that this signal decided."""


@dataclass(frozen=True)
class ActionSpec:
    name: str
    done: str
    """How an explanation says that it was taken."""
    _: KW_ONLY
    effect: str
    """What the manual says of it."""
    drops_update: bool = False
    diagnosed: bool = False
    """With `replay`, the guard looks for the cause of whatever asked for it."""
    passive: bool = False
    """It leaves training as it is."""
    guess: bool = False
    """It is costly enough that a rule which knows the cause overrules it."""
    lasts: bool = False
    """Its effect stays, so a rule may go on asking for it."""
    mends_scales: bool = False
    opens_incident: bool = True
    folds: bool = False
    """It may repeat without end, so the journal folds its lines."""
    strength: int = 0
    """An incident is explained by its strongest remedy."""
    budget: tuple[int, int, str] | None = None
    """At most this many, within this many steps, and then this action."""
    command: str = ""
    """What `fp8guard ctl` says of it, if an operator can ask for it."""
    takes_layers: bool = False


# Healthy runs on an H100 passed a ratio of 1 on 98% of their steps, and this one on 0.2% or fewer.
LARGE_OVERFLOW = 4

OUTLIER = (
    "An outlier and the other values do not fit one scale. Keep the layer in BF16, or use a recipe with "
    "block scales, such as MXFP8."
)
POISONED = (
    "One extreme batch set the scale for the steps after it. Run evaluation and warm-up passes inside "
    "guard.bf16(), or use current scaling. Shorten amax_history_len only for a new run."
)
STUCK = (
    "The scale has stopped following the amax. Look for an Inf in the amax history, an autocast inside a "
    "reentrant te.checkpoint or inside a disabled autocast, or a deep copy of a module that had already run."
)
DAMAGED = (
    "Check the GPU for XID and ECC errors, and any code that writes to the weights or the optimizer state."
)
CLIPPED = (
    "The values outgrew a scale set by earlier steps. If this repeats, raise the recipe's margin, use "
    'amax_compute_algo="max", or use current scaling. Lengthen amax_history_len only for a new run.'
)
_LOSS = "Compare the learning rate and the batches at this step with those before it."
_BALANCE = "See that the load-balancing loss, or the update of the expert bias, is on and reaches the router."
_CHECKPOINT = "Use te.checkpoint in place of torch.utils.checkpoint, and keep the autocast outside it"
_BACKWARD = (
    "Look for a gradient cast that saturates or rounds to zero (a fixed scale, a floor under the amax), "
    "a stale transposed weight or saved input, or a broken kernel."
)
_LOST_STATE = "Save guard.state_dict() with the checkpoint and load it too"

# fmt: off
_SIGNALS = (
    Signal("step", "run", "Steps judged so far, from 0. A rollback never turns it back.", per_rank=True),
    Signal("loss", "run", "Training loss of this step.",
           per_rank=True, across_ranks="mean", spreads=True, advice=_LOSS),
    Signal("val_loss", "run", "Validation loss, on the steps where it is given to `guard.log`.",
           across_ranks="mean", user_may_log=True),
    Signal("grad_norm", "run", "Norm of all gradients, unscaled and before clipping.",
           per_rank=True, spreads=True, advice=_LOSS,
           symptom="The gradients were unusually large"),
    Signal("lr", "run", "Learning rate that the schedule gives for this step.",
           per_rank=True, user_may_log=True,
           advice="Check the learning-rate schedule, and that a resume restored it.",
           symptom="The learning rate was unusually high"),
    Signal("lr_factor", "run", "What the guard's cuts multiply `lr` by; 1 if there is none."),
    Signal("trusted_lr", "run", "Highest rate that the run had reached by its newest trusted snapshot."),
    Signal("divergences", "run",
           "Given only on the step after a trial has led to a rollback: how often that has now happened.",
           advice="Put the lower rate into the schedule, or mend what makes the higher one unstable: try a "
           "longer warm-up, a lower beta2 or, in a new run, normalised queries and keys.",
           symptom="The run could not bear its learning rate"),
    Signal("diverged_lr", "run", "Given only with `divergences`: the highest rate just before that trial."),
    Signal("nonfinite", "run", "1 if the loss or a gradient is NaN or Inf, else 0.",
           per_rank=True, spreads=True,
           advice="Look for an empty or fully masked batch, and for a log, root or division near zero.",
           symptom="The loss or a gradient was NaN or Inf"),
    Signal("empty_batch", "run",
           "1 if the step is non-finite only because its batch, or a rank's, has no label, else 0.",
           advice="See why the data has so many fully masked batches, and filter them out of the data set, "
           "so that all ranks still take the same steps.",
           symptom="The batches had no labels"),
    Signal("corrupt_state", "run", "1 if weights or optimizer state hold impossible values, else 0.",
           per_rank=True, spreads=True, is_cause=True, advice=DAMAGED,
           symptom="The weights or the optimizer held an impossible value"),
    Signal("replica_mismatch", "run",
           "1 if ranks that began with equal weights differ in the parameter whose turn it is, else 0.",
           symptom="Replicas no longer held the same weights",
           advice="See that gradients are synchronised on every step: DDP decides that in the forward pass. "
           "If they are, check that rank's GPU for errors. Then restart from a checkpoint from before they "
           "parted."),
    Signal("step_seconds", "run", "Wall time of this step.", per_rank=True),
    Signal("tokens", "run", "Tokens, as counted through `guard.observe`.",
           per_rank=True, across_ranks="sum", user_may_log=True),
    Signal("tokens_per_second", "run", "Throughput of this step.", across_ranks="mean", user_may_log=True),
    Signal("mfu", "run", "Model FLOPs utilisation, from 0 to 1.", across_ranks="mean", user_may_log=True),
    Signal("memory_bytes", "run", "Peak device memory of torch's allocator, since that was last reset.",
           per_rank=True, user_may_log=True),
    Signal("guard_seconds", "run", "Wall time that the guard itself took. Rules see the previous step's.",
           per_rank=True),
    Signal("overflow", "run", "1 if any tensor's `overflow_ratio` is above 1, else 0.",
           per_rank=True, spreads=True, user_may_log=True),
    Signal("large_overflow", "run",
           f"1 if any tensor's `overflow_ratio` is above {LARGE_OVERFLOW}, else 0. Every new record amax "
           "sets `overflow`, so most healthy steps do.", per_rank=True, spreads=True),
    Signal("fp8_layers", "run", "Layers that ran in FP8 this step.", per_rank=True),
    Signal("fp8_attention", "run", "1 once attention has run in FP8, which makes it a layer. Else missing.",
           per_rank=True),
    Signal("bf16_layers", "run", "Layers that the guard keeps out of FP8."),
    Signal("bf16_age", "run", "Steps since the last switch to BF16, if the loss was healthy before it.",
           advice="The model has come to rely on FP8's clipping. Leave these layers out of the bf16 rules.",
           symptom="The loss rose right after a switch to BF16"),
    Signal("sample_interval", "run", "Steps between the layers' turns to be sampled."),
    Signal("snapshot_due", "run", "1 if a snapshot is due after this step, else 0."),
    Signal("snapshot_age", "run", "Steps since the newest trusted snapshot."),
    Signal("fp8_inactive", "run", "1 if FP8 is expected but no layer runs in it, else 0.", per_rank=True,
           blindness="No layer ran in FP8 at the latest step.",
           hint="no layer ran in FP8. Run the model inside the FP8 autocast. Only a run that is meant to "
           "be in BF16 should pass expect_fp8=False",
           advice="Run the forward pass inside the FP8 autocast. Only a run that is meant to be in BF16 "
           "should pass expect_fp8=False.",
           symptom="No layer ran in FP8"),
    Signal("hooks_silent", "run", "1 if the guard's hooks have stopped firing, else 0.", per_rank=True,
           blindness="The guard's hooks missed some or all layers at the latest step.",
           hint="the hooks saw no training pass of some or all layers. Call modules rather than their "
           "forward(), and attach to the model that trains. A CUDA graph runs no hooks",
           advice="Attach to the model that trains, and call its modules. A CUDA graph runs no hooks.",
           symptom="The guard's hooks missed some or all layers"),
    Signal("recomputed_outside_fp8", "run", "1 if a layer runs in FP8 but is recomputed outside it, else 0.",
           per_rank=True,
           blindness="Layers that ran in FP8 were recomputed outside it at the latest step.",
           hint="layers that ran in FP8 are recomputed outside it, so their gradients belong to another "
           f"forward pass. {_CHECKPOINT}",
           advice=f"{_CHECKPOINT}.",
           symptom="Layers that ran in FP8 were recomputed outside it"),
    Signal("scales_reset", "run", "1 if the FP8 scales went back to their initial values, else 0.",
           per_rank=True,
           hint=f"FP8 scales are back at 1 although training has begun. {_LOST_STATE}",
           advice="Save and load the layers' _extra_state with the weights, or use guard.resume().",
           symptom="The FP8 scales went back to their initial values"),
    Signal("scales_stale", "run",
           "1 if weights were just loaded without the FP8 scales that belong to them, else 0.", per_rank=True,
           hint=f"weights were loaded without their FP8 scales. {_LOST_STATE}",
           advice="Load the layers' _extra_state together with the weights, or use guard.resume().",
           symptom="Weights were loaded without their FP8 scales"),
    Signal("scales_frozen", "run", "1 if FP8 layers ran but their scales were not updated, else 0.",
           per_rank=True,
           blindness="The FP8 scales are not being updated.",
           hint="FP8 layers ran but their scales were not updated. Look for an autocast inside a reentrant "
           "te.checkpoint or inside a disabled autocast, and move it outside. Or for a deep copy of a module "
           "that had already run, or a change of recipe or history length. If attention is the only FP8, "
           "use current scaling",
           advice=STUCK,
           symptom="The FP8 scales were not updated"),
    Signal("stale_scale", "run",
           "Given only with `cause`: 1 if a delayed scale did not fit its tensor, else 0."),
    Signal("update_dropped", "run", "Given only with `cause`: 1 if another rule drops this update, else 0."),
    Signal("adam_rms", "run", "Root mean square of gradient over the root of Adam's second moment.",
           per_rank=True, user_may_log=True,
           advice="Adam's second moment lags the gradients. Lower beta2, or clip the updates.",
           symptom="The gradients outgrew Adam's second moment"),
    Signal("precision_gap", "run", "Difference between the FP8 and the BF16 loss on one batch.",
           across_ranks="mean", user_may_log=True,
           advice="Use fp8guard compare against a BF16 run to see whether the gap lasts.",
           symptom="The loss was higher in FP8 than in BF16"),
    *(Signal(name, "run", meaning, user_may_log=True) for name, meaning in {
        "gpu_temperature": "Highest core temperature of the run's GPUs, in degrees Celsius.",
        "gpu_power_fraction": "Highest power draw, as a share of the limit.",
        "gpu_memory_fraction": "Highest share of memory in use.",
        "gpu_utilization": "Lowest share of time in which a kernel ran.",
        "gpu_throttled": "1 under thermal throttling, hardware slowdown or the power brake, else 0.",
        "gpu_ecc_errors": "Uncorrected memory errors since the daemon first saw this trainer process.",
        "gpu_xid_errors": "XID errors since the daemon first saw this trainer process.",
        "gpu_fatal_xid_errors": "Those of them that mean a hardware fault, rather than one of the job.",
        "gpu_remap_pending": "1 if a memory row waits for a GPU reset, else 0.",
        "gpu_remap_failed": "1 if a memory row could not be remapped, else 0.",
        "gpu_lost": "1 if a GPU has fallen off the bus or fails until it is reset, else 0.",
    }.items()),

    Signal("amax", "tensor", "Largest absolute value.",
           advice="Find what makes this tensor grow. More weight decay can hold it, or, in a new run, a norm "
           "before the layer.",
           symptom="Values were unusually large"),
    Signal("scale", "tensor", "The scale that the cast used.", worst="low"),
    Signal("overflow_ratio", "tensor",
           "amax x the scale used / the format's maximum. Above 1, the cast saturated.", advice=CLIPPED,
           symptom="Values outgrew their scale"),
    Signal("next_overflow_ratio", "tensor", "`overflow_ratio` with the scale that the next cast will use.",
           advice=STUCK,
           symptom="The updated scale did not fit the values"),
    Signal("range_bits", "tensor", "log2(amax x the scale used / the format's smallest positive value).",
           worst="low", advice=POISONED,
           symptom="The scale was far too small for the values"),
    Signal("next_range_bits", "tensor", "`range_bits` with the scale that the next cast will use.",
           worst="low", advice=POISONED,
           symptom="The next scale was far too small for the values"),
    Signal("overflow_fraction", "tensor", "Share of the elements that saturate.",
           sampled=True, advice=CLIPPED,
           symptom="Values were clipped"),
    Signal("underflow_fraction", "tensor", "Share of the non-zero elements that round to zero.",
           sampled=True, advice=OUTLIER,
           symptom="Values rounded to zero"),
    Signal("quantization_error", "tensor", "Relative error that the cast adds.",
           sampled=True, advice=OUTLIER,
           symptom="The cast lost too much precision"),
    Signal("weighted_quantization_error", "tensor",
           "Relative error that an input's cast adds to the output. Only after a leap or much underflow.",
           sampled=True, advice=OUTLIER,
           symptom="Values rounded to zero, which spoilt the output"),
    Signal("fp8_attention_logit", "tensor", "Largest logit of attention that runs in FP8, under that layer.",
           sampled=True, symptom="The logits grew too large for FP8",
           advice="Set fp8_dpa and fp8_mha to False, or lower the learning rate. In a new run, normalise the "
           "queries and keys."),
    Signal("kurtosis", "tensor", "Kurtosis of the elements. Outliers raise it.", sampled=True,
           advice="Outliers are growing in this layer. Consider block scales or BF16 for it before they "
           "crowd out its other values.",
           symptom="Outliers grew"),
    Signal("format_bits", "tensor", "Bits an element: 8, or 4 under NVFP4.", sampled=True),
    Signal("block_size", "tensor", "Elements that share a scale; Inf if the whole tensor does.",
           sampled=True),
    Signal("history_max", "tensor", "Largest amax in the stored history; Inf if it holds one.",
           sampled=True, advice=STUCK,
           symptom="The amax history held an extreme value"),
    Signal("scale_mismatch", "tensor", "1 if the scale differs between ranks that must share it, else 0.",
           advice="Give the autocast one amax reduction group for all ranks that share these layers, and "
           "load the same FP8 state on each.",
           symptom="The scale differed between ranks"),
    Signal("nonfinite_scale", "tensor", "1 if the scale is NaN or Inf, else 0.", advice=STUCK,
           symptom="The scale was NaN or Inf"),

    # The prefix keeps these clear of the names that users give to `guard.log`.
    Signal("layer_output_error", "tensor", "Relative distance of the output from input x weight.",
           sampled=True, symptom="The output did not match the input times the weight",
           evidence="the output is {:.0%} away from the input times the weight",
           advice="Look for a cached FP8 weight that is never refreshed (is_first_microbatch), a wrong scale "
           "or a broken kernel."),
    Signal("layer_input_gradient_error", "tensor",
           "Relative distance of the input's gradient from the output's gradient x weight.",
           sampled=True, symptom="The input's gradient did not match the output's gradient times the weight",
           evidence="the input's gradient is {:.0%} away from the output's gradient times the weight",
           advice=_BACKWARD),
    Signal("layer_weight_gradient_error", "tensor",
           "Relative distance of the weight's gradient from the output's gradient x input.",
           sampled=True, symptom="The weight's gradient did not match the output's gradient times the input",
           evidence="the weight's gradient is {:.0%} away from the output's gradient times the input",
           advice=_BACKWARD),
    Signal("layer_backward_error", "tensor",
           "The larger of `layer_input_gradient_error` and `layer_weight_gradient_error`.",
           sampled=True, symptom="A gradient did not match its product",
           evidence="a gradient is {:.0%} away from its product", advice=_BACKWARD),
    Signal("layer_rank_error", "tensor",
           "The worst error of a layer's three products, if the other ranks have found it right. Else 0.",
           sampled=True, symptom="One rank alone computed a wrong product",
           evidence="a product that the other ranks get right is {:.0%} off",
           advice="Suspect that GPU: take its host out of the job, and test it. If the fault follows the "
           "rank to another GPU, compare that rank's data and libraries with the others'."),
    Signal("layer_micro_batches_lost", "tensor",
           "Share of the micro-batches that the weight's gradient lacks, or weighs far too little.",
           sampled=True, symptom="Micro-batches were missing from the gradient",
           evidence="{:.0%} of the micro-batches are missing from the weight's gradient",
           advice="See that every micro-batch is added to the gradient, and that nothing overwrites or "
           "clears it before the update: check is_first_microbatch, delayed weight gradients and hooks."),
    Signal("layer_gradient_replaced", "tensor",
           "0 if the optimizer's gradient has the signs of the sum of its parts, and 1 if it is unrelated.",
           sampled=True, symptom="The optimizer's gradient was not that of the backward passes",
           evidence="the optimizer's gradient is {:.0%} unrelated to that of the backward passes",
           advice="Look for code that writes to the gradient or shares its buffer between the backward pass "
           "and the update, and for a delayed weight gradient that takes another micro-batch's tensors."),
    Signal("layer_zero_gradients", "tensor", "Share of the weight's gradient that is zero; 1 if it has none.",
           sampled=True, symptom="The gradient was missing or zero",
           evidence="{:.0%} of the gradient is missing or zero",
           advice="Look for a detached tensor or a kernel with no backward pass after these layers, and for "
           "a gradient cast that returns zeros. If channels have died, lower the learning rate."),
    Signal("layer_gradient_error", "tensor", "After a probe: relative error of the gradient against BF16.",
           sampled=True, symptom="The low-precision gradient was far from the BF16 one",
           evidence="the low-precision gradient is {:.0%} away from the BF16 one",
           advice="Keep these layers in BF16. Under NVFP4, first see that stochastic rounding is on."),
    Signal("layer_gradient_lost", "tensor", "After a probe: share of the BF16 gradient that FP8's lacks.",
           sampled=True, symptom="The low-precision gradient lacked much of the BF16 one",
           evidence="the low-precision gradient lacks {:.0%} of the BF16 one",
           advice="See that every micro-batch is added to the gradient, and that its cast keeps small "
           "values. Otherwise keep these layers in BF16."),
    Signal("layer_update_lost", "tensor", "Share of the intended update that the weight did not take.",
           sampled=True, symptom="The update did not reach the weights",
           evidence="{:.0%} of the optimizer's update does not reach the weight",
           advice="Keep FP32 master weights. If there are some, see that the optimizer holds them and that "
           "they are copied to the model."),
    Signal("layer_update_ratio", "tensor", "Norm of the update over that of the weight.",
           sampled=True, symptom="The updates were large against the weights",
           evidence="one update changes the weight by {:.0%}",
           advice="Lower the learning rate, or warm up for longer."),
    Signal("layer_master_error", "tensor", "The update ratio if Adam's rate cannot explain it, else 0.",
           sampled=True, symptom="An update replaced the weights",
           evidence="one update moved the weight by {:.0%}, far more than Adam can",
           advice="The weights and their masters have disagreed, and either may be the sound copy, so copy "
           "neither over the other. If weights were just loaded, the masters missed that: start again from "
           "that checkpoint, and load it before the masters are made. If not, check the copy from "
           "the masters."),
    Signal("layer_master_gap", "tensor", "After an update: relative distance of the weight from its master.",
           sampled=True, symptom="The weights did not follow their masters",
           evidence="after its update the weight is {:.0%} away from its master",
           advice="The copy or gather from the masters is broken, so they are the only sound weights. Do not "
           "reload them from the model, and keep the optimizer's state in every checkpoint. Look for a "
           "buffer that is cleared or reused before the copy."),
    Signal("layer_update_excess", "tensor", "`layer_master_error` for an optimizer that keeps no masters.",
           sampled=True, symptom="An update was far larger than Adam's can be",
           evidence="one update moved the weight by {:.0%}, far more than Adam can",
           advice="Adam's second moments have probably rounded to zero. Keep them in BF16 or FP32 for these "
           "layers."),
    Signal("layer_weight_ratio", "tensor", "At the start and after a load: a weight's size over its peers'.",
           sampled=True, symptom="A weight was far larger than its peers",
           evidence="the loaded weight is at least {:.0f} times the size of its peers",
           advice="A quantized checkpoint was probably read without its scales. Mend the loader and start "
           "again from the original checkpoint, since any that this run saves has the fault too."),
    Signal("layer_gradient_leftover", "tensor",
           "Norm of what the gradient's buffer held before the step's backward pass, over the gradient's.",
           sampled=True, symptom="The gradient's buffer was not empty when the step began",
           evidence="before the backward pass, the gradient's buffer already holds {:.0%} of its final norm",
           advice="Clear it, and any main_grad, once after each update and not between micro-batches. If it "
           "also serves to gather the weights, clear it when they have been copied out."),
    Signal("layer_gradient_flushed", "tensor",
           "For an output's gradient: the lesser of `underflow_fraction` and the error that its cast causes.",
           sampled=True, symptom="The gradient's cast rounded most of it to zero",
           evidence="the cast rounds so much of the gradient to zero that at least {:.0%} is lost",
           advice="Look for a floor under the amax (amax_epsilon) or a scale that does not follow it. "
           "Otherwise keep these layers in BF16."),
    Signal("layer_scale_stuck", "tensor", "Casts for which a delayed scale has stayed at 1; missing below 8.",
           sampled=True, symptom="Delayed scales never left 1",
           evidence="the delayed scale is still 1 after {:.0f} casts",
           advice="Look for code that resets or reloads the FP8 state on every step, and for a "
           "scaling_factor_compute_algo that ignores the amax. Or use current scaling."),
    Signal("layer_broken_moments", "tensor", "Share of Adam's moments that no gradients could have given.",
           sampled=True, symptom="Adam's second moment was impossibly small",
           evidence="{:.0%} of Adam's second moments are impossibly small",
           advice="A checkpoint has probably rounded them to zero. Save the optimizer's state in FP32. If "
           "no such checkpoint is left, start the moments and their step count afresh with a warm-up, and "
           "keep any master weights."),
    Signal("layer_attention_logit", "tensor", "Largest attention logit, under the query layer.",
           sampled=True, symptom="The attention logits grew",
           evidence="attention logits have grown to {:.0f}",
           advice="Clip the heads with `fp8guard ctl DIR clip-attention`, or lower the learning rate. In a "
           "new run, normalise the queries and keys."),
    Signal("layer_expert_share", "tensor", "Share of the tokens that chose the busiest expert.",
           sampled=True, symptom="One expert took most tokens",
           evidence="{:.0%} of the tokens choose one expert", advice=_BALANCE),
    Signal("layer_expert_usage", "tensor", "Share of the experts in use: exp(entropy of the load) / experts.",
           sampled=True, worst="low", symptom="The router used few of the experts",
           evidence="the router uses only {:.0%} of the experts", advice=_BALANCE),
)

# A healthy run may switch precision, cut the rate or save on a schedule, so running out of those only alerts.
_ACTIONS = (
    ActionSpec("alert", "raised an alert", passive=True, folds=True,
               effect="Record the finding and notify. Training is left as it is."),
    ActionSpec("skip", "skipped", drops_update=True, diagnosed=True, folds=True, strength=1,
               budget=(50, 100, "rollback"),
               effect="Drop this step's update. The weights and the optimizer's state stay bit for bit as "
               "they were."),
    ActionSpec("rescale", "reset the scales of {layers}", diagnosed=True, mends_scales=True, folds=True,
               strength=2,
               budget=(50, 200, "bf16"), command="reset the scales of these layers, or of all",
               takes_layers=True,
               effect="Clear a tensor's amax history, and set its scale for twice its latest amax. Only "
               "delayed scaling stores a scale to reset."),
    ActionSpec("bf16", "moved {layers} to BF16", diagnosed=True, guess=True, lasts=True, strength=4,
               budget=(100, 200, "alert"),
               command="run these layers, or all, outside FP8", takes_layers=True,
               effect="Run the layers outside FP8, in the parameter or AMP dtype. After 200 steps they "
               "return with fresh scales. A layer that then fails sooner than its last stay lasted "
               "stays out twice as long. A `LayerNormMLP` or `GroupedLinear` switches as a whole."),
    ActionSpec("fp8", "returned {layers} to FP8", opens_incident=False,
               budget=(50, 200, "alert"), command="return these layers, or all, to FP8", takes_layers=True,
               effect="Return layers to FP8."),
    ActionSpec("recipe", "moved {layers} to a safer recipe", strength=3, budget=(100, 200, "alert"),
               command="run these layers, or all, in a safer recipe (see --to)", takes_layers=True,
               effect="Run Transformer Engine's layers in a safer recipe. They return as they do after "
               "`bf16`."),
    ActionSpec("restore-recipe", "returned {layers} to the run's own recipe", opens_incident=False,
               budget=(50, 200, "alert"), command="return these layers, or all, to their own recipe",
               takes_layers=True,
               effect="Return layers to the run's own recipe."),
    ActionSpec("rollback", "rolled back", drops_update=True, diagnosed=True, guess=True, strength=5,
               budget=(5, 500, "stop"), command="restore the newest trusted snapshot",
               effect="Restore the newest trusted snapshot, or else a good checkpoint. The rules' windows "
               "go back with the weights, and layers keep their present precision. The schedule and "
               "the random generators are rewound only if the data is, so that the run gets past a "
               "bad batch."),
    ActionSpec("lr", "lowered the learning rate", folds=True, strength=3,
               budget=(50, 200, "alert"),
               effect="Lower the learning rate for a while and ramp back, or cut it for good. It is lower "
               "only during `optimizer.step`, so your scheduler never sees the cut."),
    ActionSpec("clip-attention", "began to clip attention heads", lasts=True, strength=3,
               command="keep every attention head's logits in bounds from now on",
               effect="From now on, scale down each attention head whose logits are above its limit."),
    ActionSpec("checkpoint", "saved a checkpoint", passive=True, opens_incident=False,
               budget=(20, 100, "alert"), command="save the newest trusted state to disk",
               effect="Save the newest trusted state to disk, and have the trainer save too."),
    ActionSpec("stop", "stopped the run", drops_update=True, command="save the evidence and stop training",
               effect="Save the evidence and the progress, and raise `TrainingStopped`."),
)
# fmt: on

SIGNALS = {signal.name: signal for signal in _SIGNALS}
RUN_SIGNALS = {signal.name: signal.meaning for signal in _SIGNALS if signal.scope == "run"}
TENSOR_SIGNALS = {signal.name: signal.meaning for signal in _SIGNALS if signal.scope == "tensor"}
SAMPLED_SIGNALS = frozenset(signal.name for signal in _SIGNALS if signal.sampled)
CHECK_SIGNALS = frozenset(signal.name for signal in _SIGNALS if signal.evidence)
# Their verdicts state the evidence in words, and their alerts give the cure.
FINDING_SIGNALS = CHECK_SIGNALS | {"replica_mismatch"}
RANK_ERROR = "layer_rank_error"
BLINDNESS_SIGNALS = tuple(signal.name for signal in _SIGNALS if signal.blindness)

ACTION_SPECS = {action.name: action for action in _ACTIONS}
ACTIONS = tuple(ACTION_SPECS)
DROPPING = frozenset(action.name for action in _ACTIONS if action.drops_update)
DIAGNOSED = frozenset(action.name for action in _ACTIONS if action.diagnosed)
PASSIVE = frozenset(action.name for action in _ACTIONS if action.passive)

# What `fp8guard ctl` can ask for.
COMMANDS = {
    "arm": "act on the rules (mode enforce)",
    "disarm": "only record what the rules would do (mode observe)",
    "expect-change": "accept the loss that follows: the data or the objective is about to change",
    "audit": "measure which layers should leave low precision; needs replay, and changes nothing",
    "restore-lr": "undo the guard's cuts of the learning rate",
    "stop-clipping": "end the attention clip, and let no rule start it again",
    **{action.name: action.command for action in _ACTIONS if action.command},
}

CAUSES = ("transient", "precision", "weights", "data", "unknown")
TENSOR_KINDS = ("input", "weight", "grad_output")
ATTENTION_PARTS = ("qkv", "out", "softmax")


def blames_device(signals: Sequence[str]) -> bool:
    """Of a verdict's signals. Other rules read this one last, to leave the finding to its own rule."""
    return RANK_ERROR in signals[:1]


def is_built_in(name: str) -> bool:
    return name in SIGNALS
