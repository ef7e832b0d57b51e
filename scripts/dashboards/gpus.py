"""The health of the GPUs, and the ranks that use them."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from scripts.dashboards.frame import board, variable
from scripts.dashboards.panels import Column, Panel, lines, rates, stat, table, timeline
from scripts.dashboards.promql import daemon, or_zero, peak, per_minute, run

_GPU = "{{host}} GPU {{gpu}}"
_SLOWED = 'reason!="power_cap"'  # running at the power cap is how a busy GPU is meant to run


def _gpu(name: str, *matchers: str) -> str:
    return daemon(f"gpu_{name}", 'host=~"$host"', *matchers)


def _each(expression: str, *labels: str) -> str:
    return f"max by ({', '.join(('host', 'gpu', *labels))}) ({expression})"


def _recent(name: str, *matchers: str) -> str:
    return f"round({_each(f'increase({_gpu(name, *matchers)}[$__range])')})"


def _trouble(title: str, about: str, each: str) -> Panel:
    return stat(title, about, f"sum({each})", limits={1: "red"})


def build() -> Dashboard:
    lost, xids = _each(_gpu("lost")), _recent("xids_total", 'class="fatal"')
    uncorrected = _recent("ecc_errors_total", 'kind="uncorrected"')
    memory = f"{_gpu('memory_used_bytes')} / {_gpu('memory_capacity_bytes')}"
    remaps = f"{_each(_gpu('row_remap_pending'))} + 2 * {_each(_gpu('row_remap_failed'))}"
    fatal = _gpu("xid_timestamp_seconds", 'class="fatal"')
    ailing = f"({_gpu('recovery_action')} > 0 or {_gpu('row_remap_pending')} > 0 or {fatal})"
    state = f"max by (instance, gpu) (2 * {_gpu('lost')} > 0 or {ailing} > bool 0 or {_gpu('lost')})"
    stats = [
        stat("GPUs", "On the selected hosts, whichever run uses them.", f"count({lost})"),
        _trouble("Lost", "GPUs that have fallen off the bus, or fail until they are reset.", lost),
        _trouble(
            "Throttled", "GPUs slowed by anything but the power cap.", _each(_gpu("throttled", _SLOWED))
        ),
        _trouble("Fatal XIDs", "Hardware faults in the time range.", xids),
        _trouble("Uncorrected ECC", "Memory errors in the time range.", uncorrected),
        stat(
            "Energy",
            "Used in the time range.",
            f"sum({_each('increase({}[$__range])'.format(_gpu('energy_joules_total')))}) / 3600",
            "watth",
        ),
    ]
    ranks = table(
        "GPUs of this run",
        "Matched by UUID, for a live run. `fp8guard serve --gpus-only` adds a job's other nodes.",
        [
            Column("Rank", "rank", width=70),
            Column("Host", "host"),
            Column("GPU", "gpu", width=70),
            Column("UUID", "uuid"),
            Column(
                "State",
                query="max by (rank, host, gpu, uuid) ({} * on (instance, gpu) group_left () {})".format(
                    _gpu("rank_info", 'run="$run"'), state
                ),
                width=110,
                states={0: ("ok", "green"), 1: ("needs reset", "orange"), 2: ("lost", "red")},
            ),
        ],
        sort="State",
        empty="No GPU is matched to this run",
    )
    faults = table(
        "Faults",
        "Errors in the time range. A dash is a reading that the GPU does not offer.",
        [
            Column("Host", "host"),
            Column("GPU", "gpu", width=70),
            Column("Fatal XIDs", query=xids, limits={1: "red"}),
            Column("Other XIDs", query=_recent("xids_total", 'class="other"'), limits={1: "orange"}),
            Column("Jobs' own XIDs", query=_recent("xids_total", 'class="application"')),
            Column("Worst XID", query=_each(_gpu("last_xid"))),
            Column("Uncorrected ECC", query=uncorrected, limits={1: "red"}),
            Column("Rows remapped", query=f"sum by (host, gpu) ({_each(_gpu('remapped_rows'), 'kind')})"),
            Column(
                "Remapping",
                query=f"clamp_max({remaps}, 2)",
                states={0: ("ok", "green"), 1: ("needs reset", "orange"), 2: ("failed", "red")},
            ),
        ],
        sort="Fatal XIDs",
    )
    wrong = stat(
        "Ranks computing wrongly",
        "Ranks whose results were wrong where their replicas' were right. `fp8guard status DIR` names them.",
        or_zero(f"count(max by (rank) ({run('rank_faulty')}))"),
        limits={1: "red"},
    )
    busy = {_GPU: _each(_gpu("utilization_ratio"))}
    power = {_GPU: _each(_gpu("power_watts")), "limit": f"min({_gpu('power_limit_watts')})"}
    load = [
        lines("Utilization", "Share of time in which a kernel ran.", busy, "percentunit").min(0).max(1),
        lines("Memory", "Share in use.", {_GPU: _each(memory)}, "percentunit").min(0).max(1),
    ]
    heat = [
        lines("Temperature", "Of the core.", {_GPU: _each(peak(_gpu("temperature_celsius")))}, "celsius"),
        lines("Power", "Draw, against the lowest enforced limit.", power, "watt").min(0),
    ]
    throttling = timeline(
        "Throttling",
        "A busy GPU is meant to run at its power cap. Slowed is heat, hardware slowdown or the power brake.",
        _GPU,
        _each(f"2 * {peak(_gpu('throttled', _SLOWED))} or {peak(_gpu('throttled'))}"),
        {0: ("full speed", "green"), 1: ("power cap", "blue"), 2: ("slowed", "red")},
    )
    errors = rates(
        "Errors per minute",
        "A corrected memory error does no harm, but a rising rate often comes before an uncorrected one.",
        {
            f"{_GPU} {{{{class}}}} XID": _each(per_minute(_gpu("xids_total")), "class"),
            f"{_GPU} {{{{kind}}}} ECC": _each(per_minute(_gpu("ecc_errors_total")), "kind"),
        },
    )
    return board(
        "fp8guard-gpus",
        "GPUs",
        __doc__,
        {
            "": [(3, [*stats[:3], wrong]), (3, stats[3:]), (8, [faults]), (8, [ranks, throttling, errors])],
            "Load": [(8, load), (8, heat)],
        },
        [variable("host", daemon("gpu_lost"))],
    )
