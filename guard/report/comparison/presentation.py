"""A comparison as lines of text."""

from pathlib import Path

from fp8guard.report.comparison.gaps import Comparison, Figure, MeanGap

_VERDICTS = {
    "same": "The losses are identical at every shared step.",
    "nonfinite": "A run ends with a loss that is NaN or Inf, so the gap says little.",
    "too_short": "The runs share too few points to measure the noise.",
}
# Title, divisor and format.
FIGURES = {
    "tokens_per_second": ("tokens/s", 1.0, ",.0f"),
    "step_seconds": ("s/step", 1.0, ".4g"),
    "mfu": ("MFU (%)", 0.01, ".1f"),
    "memory_bytes": ("peak memory (GiB)", 2.0**30, ".2f"),
}


def _loss_row(title: str, gap: MeanGap) -> tuple[str, str, str, str]:
    relative = "" if gap.relative_gap is None else f" ({gap.relative_gap:+.2%})"
    title = f"{title}, steps {gap.first_step}-{gap.last_step}"
    return title, f"{gap.a:.5g}", f"{gap.b:.5g}", f"{gap.gap:+.3g}{relative}"


def _rows(result: Comparison) -> list[tuple[str, str, str, str]]:
    rows = [_loss_row("final loss", result.loss), _loss_row("mean loss", result.overall_loss)]
    if any(result.nonfinite.values()):
        rows.append(("non-finite losses", str(result.nonfinite["a"]), str(result.nonfinite["b"]), ""))
    if val := result.validation:
        rows.append((f"validation loss, step {val.step}", f"{val.a:.5g}", f"{val.b:.5g}", f"{val.gap:+.3g}"))
        change = f"{val.relative_perplexity_gap:+.2%}"
        rows.append(("validation perplexity", f"{val.perplexity_a:.5g}", f"{val.perplexity_b:.5g}", change))
    for signal, (title, unit, style) in FIGURES.items():
        figure: Figure = getattr(result, signal)
        if figure.a or figure.b:
            a, b = (
                "unknown" if value is None else f"{value / unit:{style}}" for value in (figure.a, figure.b)
            )
            rows.append((title, a, b, "" if figure.ratio is None else f"x{figure.ratio:.3f}"))
    return rows


def labels(result: Comparison) -> list[tuple[str, str]]:
    """Each side with its path, after its run's name where the path does not show that."""
    sides = (("A", result.a, result.run_names["a"]), ("B", result.b, result.run_names["b"]))
    return [
        (side, f"{name} ({path})" if name and name not in Path(path).parts else path)
        for side, path, name in sides
    ]


def verdict_sentence(result: Comparison) -> str:
    if result.verdict in _VERDICTS:
        return _VERDICTS[result.verdict]
    loss = result.loss

    def size(value: float) -> str:
        return f"{value:.3g}" + (f" ({value / abs(loss.a):.2%})" if loss.a else "")

    if result.verdict == "within_noise":
        return f"There is no consistent gap in the final loss. One above {size(loss.margin or 0)} would show."
    side = "higher" if loss.gap > 0 else "lower"
    if loss.consistent:
        return f"B ends with a consistently {side} loss than A, by {size(abs(loss.gap))}."
    return f"B ends with a {side} loss than A, by {size(abs(loss.gap))} on average, but the gap is unsteady."


def findings(result: Comparison) -> list[str]:
    lines, loss = [verdict_sentence(result)], result.loss
    if loss.noise and result.verdict != "same":
        lines.append(
            f"The gap has a standard error of {loss.standard_error:.2g}, and is "
            f"{abs(loss.gap) / loss.noise:.2f} times the step-to-step noise of {loss.noise:.3g}."
        )
        if val := result.validation:
            lines.append(f"The validation gap is {abs(val.gap) / loss.noise:.2f} times that noise.")
    if result.validation is None:
        lines.append("The runs share no validation loss.")
    return lines + [f"Note: {note}" for note in result.notes]


def table(result: Comparison) -> list[tuple[str, str, str, str]]:
    return [("", "A", "B", "B against A"), *_rows(result)]


def summary_lines(result: Comparison) -> list[str]:
    rows = table(result)
    first, second, third = (max(len(row[column]) for row in rows) for column in range(3))
    lines = [f"{title:<{first}}  {a:>{second}}  {b:>{third}}  {gap}".rstrip() for title, a, b, gap in rows]
    return [*map(": ".join, labels(result)), "", *lines, "", *findings(result)]
