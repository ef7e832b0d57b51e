"""Is the run healthy, which layer went wrong, and what did the guard do."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from fp8guard.rules.catalog import FINDING_SIGNALS, LARGE_OVERFLOW, SIGNALS
from scripts.dashboards.frame import Line, board, link
from scripts.dashboards.incidents import actions, incident_count, incident_table
from scripts.dashboards.panels import Column, Panel, lines, rates, stat, table, timeline
from scripts.dashboards.promql import (
    NEEDS_STORED_SCALE,
    STATUSES,
    finite,
    last_seen,
    or_zero,
    peak,
    per_minute,
    run,
    signal,
    status,
    stepping,
)

UID = "fp8guard-run"
_COLORS = {"finished": "blue", "healthy": "green", "incident": "orange"}
_COLORS |= dict.fromkeys(("needs a look", "finished, needs a look"), "orange")
_STATES = {code: (name, _COLORS.get(name, "red")) for code, name in enumerate(STATUSES, 1)}
_THIS_RUN = 'run="$run"'


def _line(selector: str, by: str = "") -> str:
    return f"max by ({by}) ({stepping(selector)})"


def _level(name: str) -> str:
    return _line(run(name))


def _worst(name: str, by: str = "") -> str:
    return _line(peak(run(name)), by)


def _summary() -> list[Line]:
    blind = run("run_concerns", 'kind="blind"')
    stats = [
        stat(
            "Status",
            "As last seen. Not reported means that the run was live when its daemon last answered for it.",
            status(_THIS_RUN),
            states=_STATES,
        ),
        stat(
            "FP8 watch",
            "Blind if FP8 is expected but inactive, the guard's hooks are silent, or scales are not updated.",
            f"max({blind}) > bool 0",
            states={0: ("ok", "green"), 1: ("blind", "red")},
        ),
        stat(
            "Mode",
            "enforce acts. observe only records what it would have done.",
            f"max by (mode) ({run('run_info')})",
            label="mode",
        ),
        stat("Step", "The latest step.", last_seen("step", _THIS_RUN), "locale"),
        stat(
            "Last step",
            "Time since it ended.",
            f"time() - {last_seen('last_step_timestamp_seconds', _THIS_RUN)}",
            "s",
        ),
        stat("Latest loss", "Training loss at the latest step.", last_seen("loss", _THIS_RUN)).decimals(3),
        incident_count(),
        stat(
            "Layers in BF16",
            "Layers that the guard keeps out of FP8.",
            "max({})".format(run("layers", 'precision="bf16"')),
            limits={1: "orange"},
        ),
    ]
    safety = [
        stat(
            "Good checkpoint",
            "Step of the newest checkpoint that healthy steps have followed.",
            last_seen("good_checkpoint_step", _THIS_RUN),
            "locale",
        ).no_value("none"),
        stat(
            "Its age",
            "Time since the newest good checkpoint was saved.",
            f"time() - {last_seen('good_checkpoint_timestamp_seconds', _THIS_RUN)}",
            "s",
        ).no_value("none"),
        stat(
            "Attention clip",
            "Whether the guard is holding attention logits down.",
            f"max({run('attention_clip_on')})",
            states={0: ("off", "text"), 1: ("on", "blue")},
        ),
        stat(
            "Judging",
            "Whether the guard judges a step while the next one runs. `fp8guard status` says why not.",
            or_zero(f"max({run('judges_late')})"),
            states={0: ("waits", "text"), 1: ("a step late", "green")},
        ),
    ]
    history = timeline(
        "Status history",
        "The worst status at each time.",
        "status",
        status(_THIS_RUN, over_time=True),
        _STATES,
    )
    return [
        (3, stats),
        (6, [incident_table("What went wrong, and what the guard did")]),
        (3, [history]),
        (3, safety),
    ]


def _training() -> list[Line]:
    loss = lines(
        "Loss",
        "The peak is the worst step of the last minute, so a one-step spike shows. A gap in it is a loss "
        "that was not finite. Validation needs `guard.log(val_loss=...)`.",
        {"loss": _level("loss"), "peak": _worst("loss_peak"), "validation": _line(signal("val_loss"))},
    )
    norm = lines(
        "Gradient norm",
        "Before clipping. The peak is the worst step of the last minute.",
        {"norm": _level("grad_norm"), "peak": _worst("grad_norm_peak")},
        log=True,
    )
    bad = rates(
        "Bad steps per minute",
        "A spike is a loss six sigmas above its moving mean, whether or not a rule acted on it.",
        {
            "loss spikes": f"max({per_minute(run('loss_spikes_total'))})",
            "not finite": f"max({per_minute(run('nonfinite_steps_total'))})",
        },
    )
    rate = lines(
        "Learning rate",
        "The two differ while the guard cuts the rate. `fp8guard status DIR` says why, and "
        "`fp8guard ctl DIR restore-lr` undoes it.",
        {"applied": _level("learning_rate"), "schedule": _level("scheduled_learning_rate")},
        "sci",
    )
    step = lines("Progress", "The latest step.", {"step": _level("step")}, "locale")
    clipped = rates(
        "Heads clipped per minute",
        "Attention heads that the guard has scaled down. `fp8guard ctl DIR stop-clipping` turns that off.",
        {"heads": f"max({per_minute(run('clipped_heads_total'))})"},
    )
    logit = lines(
        "Largest attention logit",
        "Over all layers. Most healthy runs stay under 100. Heads stop learning once it runs away.",
        {"logit": finite(_worst("layer_attention_logit"))},
        "short",
        log=True,
    ).no_value("No attention was measured")
    return [(8, [loss, norm]), (7, [step, rate]), (7, [logit, clipped]), (7, [actions(), bad])]


def _precision() -> list[Line]:
    overflowed = lines(
        "Steps that overflowed",
        f"Share of steps with an overflow ratio above {LARGE_OVERFLOW}. A healthy run stays near zero.",
        {"share": _level("overflow_step_ratio")},
        "percentunit",
    )
    clipped = lines(
        "Worst share of clipped values",
        "Share of a tensor's elements that saturated, over all layers.",
        {"{{tensor}}": _worst("overflow_fraction", "tensor")},
        "percentunit",
    )
    worst = lines(
        "Worst overflow ratio",
        "amax x scale / the format's maximum, over all layers. The default rules skip a step above 16. "
        "1e12 stands for that or more.",
        {"ratio": finite(_worst("overflow_ratio"))},
        "short",
        log=True,
        limits={16: "red"},
    )
    underflow = lines(
        "Worst underflow",
        "Share of elements that rounded to zero, over all layers. Healthy gradients can lose half.",
        {"{{tensor}}": _worst("underflow_fraction", "tensor")},
        "percentunit",
    )
    gap = lines(
        "FP8/BF16 precision gap",
        "How much higher one batch's loss is in FP8 than outside it. Needs `attach(probe_every=N)` and "
        "`guard.step(loss, replay=...)`.",
        {"gap": _line(signal("precision_gap"))},
        "percentunit",
    )
    error = lines(
        "Worst quantization error",
        "Relative error of the cast, over all layers.",
        {"{{tensor}}": finite(_worst("quantization_error", "tensor"))},
        "percentunit",
    )
    flags = "|".join(
        name
        for name, each in SIGNALS.items()
        if each.scope == "run" and (each.hint or name in FINDING_SIGNALS)
    )
    checks = timeline(
        "Checks",
        "The guard's checks on the whole run. `fp8guard status DIR` says what to do about one that fails.",
        "{{signal}}",
        _line(peak(run("signal", f'signal=~"{flags}"')), "signal"),
        {0: ("ok", "green"), 1: ("failed", "red")},
    )
    return [
        (7, [error, underflow, gap.no_value("Needs probe_every")]),
        (7, [checks, worst.no_value(NEEDS_STORED_SCALE), overflowed.min(0), clipped.min(0)]),
    ]


def _speed() -> list[Line]:
    times = {"mean": _level("step_duration_seconds"), "peak": _worst("step_duration_peak_seconds")}
    panels = [
        lines("Step time", "Over the last minute.", times, "s"),
        lines(
            "Tokens per second", "Over the last minute.", {"tokens": _level("tokens_per_second")}, "short"
        ).no_value("Needs guard.observe(loss, tokens)"),
        lines("MFU", "Model FLOPs utilization.", {"MFU": _level("mfu_ratio")}, "percentunit").no_value(
            "Needs flops_per_token and peak_flops"
        ),
        lines(
            "Guard overhead",
            "Share of step time spent in the guard.",
            {"overhead": _level("guard_overhead_ratio")},
            "percentunit",
        ),
    ]
    return [(7, [panel.min(0) for panel in panels])]


def _ranks() -> list[Line]:
    return [
        (
            7,
            [
                lines(
                    title,
                    "The 16 ranks that stand out most, at the latest step.",
                    {"rank {{rank}} on {{host}}": _line(run(name), "rank, host")},
                    unit,
                ).no_value("Needs more than one rank")
                for title, name, unit in (
                    ("Loss by rank", "rank_loss", "none"),
                    ("Gradient norm by rank", "rank_grad_norm", "none"),
                    ("Step time by rank", "rank_step_duration_seconds", "s"),
                )
            ],
        )
    ]


def runs_table(*matchers: str) -> Panel:
    stepped = last_seen("last_step_timestamp_seconds", *matchers)
    columns = [
        Column("Run", "run", link=link(UID, run="${__value.raw:percentencode}")),
        Column("Status", query=status(*matchers), states=_STATES),
        Column("Step", query=last_seen("step", *matchers), unit="locale"),
        Column("Loss", query=last_seen("loss", *matchers)),
        Column("Last step", query=f"time() - {stepped}", unit="s"),
        Column("Problems in the record", query=last_seen("run_problems", *matchers), limits={1: "orange"}),
    ]
    return table(
        "Runs", "Every run of the time range as it was last seen, worst first.", columns, sort="Status"
    )


def build() -> Dashboard:
    sections = {
        "": _summary(),
        "Training": _training(),
        "FP8": _precision(),
        "Speed": _speed(),
        "Ranks": _ranks(),
        "All runs": [(7, [runs_table()])],
    }
    return board(UID, "Run health", __doc__, sections)
