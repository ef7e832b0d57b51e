"""What set the guard off, what it did, and what that cost."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from scripts.dashboards.frame import board
from scripts.dashboards.panels import Column, Panel, lines, rates, stat, table
from scripts.dashboards.promql import incidents, of_incidents, or_zero, per_minute, run, stepping

_OUTCOMES = {
    "ongoing": "orange",
    "recovered": "green",
    "raised": "orange",
    "quiet": "text",
    "stopped": "red",
    "unresolved": "red",
}
_CAUSES = {"transient": "blue", "precision": "purple", "weights": "red", "data": "yellow", "unknown": "text"}
_VERDICTS = {"good": "green", "suspect": "orange", "bad": "red"}
_CAUSE = Column("Cause", "cause", states={name: (name, color) for name, color in _CAUSES.items()})
_NONE = "No incident in this time range"


def incident_table(title: str) -> Panel:
    return table(
        title,
        "Incidents that began in the time range, newest first. `fp8guard explain DIR` has the evidence.",
        [
            Column("Began", query=incidents(), unit="dateTimeAsLocalNoDateIfToday", width=160),
            Column("Step", "step", width=80),
            Column("Layer", "layer"),
            Column("Rule", "rule", width=150),
            Column("First signal", "reason"),
            Column("Guard did", "actions"),
            _CAUSE,
            Column("Steps lost", query=of_incidents("incident_lost_steps"), width=100, limits={1: "orange"}),
            Column("Outcome", "outcome", width=110, states={n: (n, color) for n, color in _OUTCOMES.items()}),
        ],
        sort="Began",
        empty=_NONE,
    )


def incident_count() -> Panel:
    about = "Incidents that began in the time range."
    return stat("Incidents", about, or_zero(f"count{incidents()}"), limits={1: "orange"})


def actions() -> Panel:
    return rates(
        "Actions per minute",
        "What the guard did, by rule or by hand. In observe mode, what it would have done.",
        {
            legend: f"max by (action) ({per_minute(run(name))})\n"
            f"and max by (action) (increase({run(name)}[$__range] @ end())) > 0"
            for legend, name in (
                ("{{action}}", "actions_total"),
                ("{{action}} (observed)", "observed_actions_total"),
            )
        },
    ).no_value("No action in this time range")


def _tally(column: Column, about: str, blank: str) -> Panel:
    name = column.field
    first = f'label_replace({incidents()}, "{name}", "$1", "{name}", "(.*) and [0-9]+ more")'
    named = f'label_replace({first if name == "layer" else incidents()}, "{name}", "{blank}", "{name}", "")'
    counts = Column("Incidents", query=f"count by ({name}) ({named})", width=100)
    return table(f"By {name}", about, [column, counts], sort="Incidents", empty=_NONE)


def build() -> Dashboard:
    began = f"max{incidents()}"
    lasted = f"{of_incidents('incident_end_timestamp_seconds')} - max by (incident) {incidents()} / 1000"
    totals = [
        incident_count(),
        stat("Latest", "When the latest incident began.", began, "dateTimeFromNow").no_value("none"),
        stat(
            "Longest",
            "The longest time from an incident's first signal to its last journal line.",
            f"max({lasted})",
            "s",
        ).no_value("none"),
        stat(
            "Steps lost",
            "Steps undone by the rollbacks of these incidents.",
            or_zero(f"sum{of_incidents('incident_lost_steps')}"),
            limits={1: "orange"},
        ),
    ]
    tallies = [
        _tally(
            _CAUSE,
            "Found by rerunning the batch, which needs `guard.step(loss, replay=...)`. transient: the same "
            "computation came out healthy, so suspect the hardware. precision: healthy outside FP8. weights: "
            "healthy on the last snapshot. data: unhealthy even there. unknown: not settled.",
            "not diagnosed",
        ),
        _tally(Column("Rule", "rule"), "The rule that fired first.", "no rule"),
        _tally(Column("Layer", "layer"), "The layer that went wrong first.", "whole run"),
    ]
    lost = {
        name: f"max({per_minute(run(metric))})"
        for name, metric in (("taken", "steps_total"), ("undone", "steps_lost_total"))
    }
    cost = [
        actions(),
        rates("Steps per minute", "Steps taken, against steps undone by rollbacks.", lost),
        rates(
            "Tokens lost per minute",
            "Tokens undone by rollbacks. Needs `guard.observe(loss, tokens)`.",
            {"lost": f"max({per_minute(run('tokens_lost_total'))})"},
        ),
    ]
    fallback = [
        lines(
            "Snapshot age",
            "Steps that a rollback would undo.",
            {"age": f"max({stepping(run('snapshot_age_steps'))})"},
        ).no_value("No trusted snapshot"),
        lines(
            "Steps since the last checkpoint",
            "A crash would lose the steps since the newest one, and damage those since the newest good one.",
            {
                legend: f"clamp_min(max({run('step')} - {run(name)}), 0)"
                for legend, name in (("newest", "checkpoint_step"), ("newest good", "good_checkpoint_step"))
            },
        ).no_value("No checkpoint"),
    ]
    saved = f"1000 * max by (step, writer, verdict, reason) ({run('checkpoint_timestamp_seconds')})"
    checkpoints = table(
        "Checkpoints",
        "The newest few, the trainer's and the guard's. A restart never begins from a bad one.",
        [
            Column("Saved", query=saved, unit="dateTimeAsLocalNoDateIfToday", width=160),
            Column("Step", "step", width=80),
            Column("Writer", "writer", width=120),
            Column("Verdict", "verdict", width=100, states={n: (n, color) for n, color in _VERDICTS.items()}),
            Column("Reason", "reason"),
        ],
        sort="Saved",
        empty="No checkpoint",
    )
    return board(
        "fp8guard-incidents",
        "Incidents",
        __doc__,
        {
            "": [(3, totals), (10, [incident_table("Incident log")]), (7, tallies)],
            "Cost": [(8, cost)],
            "Going back": [(7, fallback), (7, [checkpoints])],
        },
    )
