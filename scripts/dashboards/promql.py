"""The PromQL that several dashboards share.

Queries aggregate `job` and `instance` away, so a run is one line even if its daemon moves or two follow it.
"""

DAEMON = 'job=~"$job", instance=~"$instance"'
# Worst last, so that `max` keeps the worst.
STATUSES = ("finished", "healthy", "incident", "stalled", "stopped", "dead")


def daemon(name: str, *matchers: str) -> str:
    return f"fp8guard_{name}{{{', '.join((DAEMON, *matchers))}}}"


def run(name: str, *matchers: str) -> str:
    return daemon(name, 'run="$run"', *matchers)


def signal(name: str) -> str:
    return run("signal", f'signal="{name}"')


def peak(selector: str) -> str:
    """Keeps a short peak in sight however far the view is zoomed out."""
    return f"max_over_time({selector}[$__rate_interval])"


def per_minute(counter: str) -> str:
    return f"60 * rate({counter}[$__rate_interval])"


def status(*matchers: str, over_time: bool = False) -> str:
    """Each run's status as its place in `STATUSES`, from 1."""
    selectors = (daemon("run_status", *matchers, f'status="{name}"') for name in STATUSES)
    terms = (f"{code} * {peak(each) if over_time else each}" for code, each in enumerate(selectors, 1))
    return "max by (run) (\n  " + "\n  or ".join(terms) + "\n)"


def incidents() -> str:
    """One series for each incident that began in the time range. Its value is the start in milliseconds.

    An incident's labels change until it ends, which leaves several series of it. This takes the one being
    exported, or failing that a closed one, or failing that any.
    """
    name = "incident_start_timestamp_seconds"
    closed = run(name, 'outcome!="ongoing"')
    choices = (f"{run(name)} @ end()", _remembered(closed), _remembered(run(name)))
    chosen = "\n  or on (incident) ".join(f"topk by (incident) (1, {choice})" for choice in choices)
    return f"(1000 * (\n  {chosen}\n) >= ${{__from}} <= ${{__to}})"


def of_incidents(name: str) -> str:
    """A metric of each of `incidents()`."""
    return f"(max by (incident) ({_remembered(run(name))}) and on (incident) {incidents()})"


def or_zero(expression: str) -> str:
    """Zero only while the run is being scraped: no news is not good news."""
    return f"{expression} or 0 * max({run('run_info')})"


def _remembered(selector: str) -> str:
    return f"last_over_time({selector}[$__range] @ end())"
