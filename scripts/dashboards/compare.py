"""Several runs against the step."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from scripts.dashboards.frame import board, variable
from scripts.dashboards.health import runs_table
from scripts.dashboards.panels import Panel, by_step
from scripts.dashboards.promql import daemon, finite, peak

_RUNS = 'run=~"$runs"'


def _each(name: str, *matchers: str) -> str:
    return f"max by (run) ({daemon(name, _RUNS, *matchers)})"


def _worst(name: str, *matchers: str) -> str:
    return f"max by (run) ({peak(daemon(name, _RUNS, *matchers))})"


def _chart(title: str, about: str, query: str, unit: str = "none", *, log: bool = False) -> Panel:
    return by_step(title, about, _each("step"), query, unit, log=log)


def build() -> Dashboard:
    about_peaks = "The worst step of the minute before each point."
    training = [
        _chart("Loss", "At the steps that Prometheus saw.", _each("loss")),
        _chart("Peak loss", f"{about_peaks} One that was not finite is left out.", _worst("loss_peak")),
    ]
    more = [
        _chart("Validation loss", "Needs `guard.log(val_loss=...)`.", _each("signal", 'signal="val_loss"')),
        _chart("Peak gradient norm", about_peaks, _worst("grad_norm_peak"), log=True),
        _chart("Learning rate", "As used, with any cut by the guard.", _each("learning_rate"), "sci"),
    ]
    not_gradients = 'tensor!="grad_output"'
    precision = [
        _chart(
            "Worst quantization error",
            "Over all layers.",
            finite(_worst("quantization_error")),
            "percentunit",
        ),
        _chart(
            "Worst underflow",
            "Over all inputs and weights.",
            _worst("underflow_fraction", not_gradients),
            "percentunit",
        ),
        _chart("Layers in BF16", "That the guard keeps out of FP8.", _each("layers", 'precision="bf16"')),
    ]
    rest = [
        _chart("Tokens per second", "Over the last minute.", _each("tokens_per_second"), "short"),
        _chart(
            "Chosen signal", "The run signal that is selected above.", _each("signal", 'signal="$signal"')
        ),
    ]
    return board(
        "fp8guard-compare",
        "Compare",
        __doc__,
        {"": [(10, training), (8, more), (8, precision), (8, rest), (7, [runs_table(_RUNS)])]},
        [
            variable("runs", daemon("run_readable"), label="run"),
            variable("signal", daemon("signal", _RUNS), many=False),
        ],
        of_one_run=False,
    )
