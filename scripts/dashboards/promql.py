"""The PromQL that several dashboards share.

Queries aggregate `job` and `instance` away, so a run is one line even if its daemon moves or two follow it.
"""

DAEMON = 'job=~"$job", instance=~"$instance"'
# Worst last, so that `max` keeps the worst.
STATUSES = (
    *("finished", "healthy", "finished, needs a look", "needs a look", "incident"),
    *("not reported", "stalled", "stopped", "dead"),
)
NEEDS_STORED_SCALE = "Needs a recipe with a stored scale"
_LIVE = 'status=~"healthy|incident"'
_SAME_RUN = "on (job, instance, run)"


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


def stepping(expression: str) -> str:
    """Only while the run takes steps. A daemon keeps the last readings, which would draw a level line."""
    return f"{expression} and {_SAME_RUN} {peak(run('run_status', _LIVE))} == 1"


def finite(expression: str) -> str:
    """Grafana would draw Inf, the worst reading of all, as a gap."""
    return f"clamp_max({expression}, 1e12)"


def status(*matchers: str, over_time: bool = False) -> str:
    """Each run's status as its place in `STATUSES`, from 1.

    The daemon of `attach(port=...)` ends with its run, so the present status is the last one seen.
    """
    window = peak if over_time else _remembered

    def holds(name: str, *more: str) -> str:
        return f"{window(daemon(name, *matchers, *more))} > 0"

    def is_(name: str) -> str:
        return holds("run_status", f'status="{name}"')

    # A run that is marked for a look has the status "incident" if it lives.
    concerned = f"{is_('incident')} unless {_SAME_RUN} {holds('open_incidents')}"
    cases = {name: is_(name) for name in STATUSES if " " not in name} | {
        "incident": f"{is_('incident')} and {_SAME_RUN} {holds('open_incidents')}",
        "needs a look": f"{concerned} or {is_('healthy')} and {_SAME_RUN} {holds('run_needs_look')}",
        "finished, needs a look": f"{is_('finished')} and {_SAME_RUN} {holds('run_needs_look')}",
    }
    if not over_time:
        live = holds("run_status", 'status=~"healthy|incident|stalled"')
        cases["not reported"] = f"{live} unless {_SAME_RUN} {daemon('run_info', *matchers)}"
    # The worst first, since `or` keeps the first of two series with the same labels.
    names = [name for name in reversed(STATUSES) if name in cases]
    worst = "\n  or ".join(f"{STATUSES.index(name) + 1} * ({cases[name]})" for name in names)
    return f"max by (run) (\n  {worst}\n)" if over_time else latest(worst, *matchers)


def latest(expression: str, *matchers: str) -> str:
    """By run, from the daemon with the newest news of it. Of two with the same, one that is still there."""
    beat = daemon("run_heartbeat_timestamp_seconds", *matchers)
    newest = f"topk by (run) (1, {beat} + 1 or {_remembered(beat)})"
    return f"max by (run) ((\n  {expression}\n) and {_SAME_RUN} {newest})"


def last_seen(name: str, *matchers: str) -> str:
    return latest(_remembered(daemon(name, *matchers)), *matchers)


def incidents() -> str:
    """One series for each incident that began in the time range. Its value is the start in milliseconds.

    An incident's labels change until it ends, which leaves several series of it. This takes the one being
    exported, or failing that a closed one, or failing that any.
    """
    name = "incident_start_timestamp_seconds"
    closed = run(name, 'outcome!="ongoing"')
    choices = (f"{run(name)} @ end()", _remembered(closed), _remembered(run(name)))
    chosen = "\n  or on (incident) ".join(f"topk by (incident) (1, {choice})" for choice in choices)
    began = f"max({_remembered(run('run_start_timestamp_seconds'))})"
    earlier_run = f"{_remembered(run(name))} < on () group_left {began}"
    return f"(1000 * ((\n  {chosen}\n) unless on (incident) {earlier_run}) >= ${{__from}} <= ${{__to}})"


def of_incidents(name: str) -> str:
    """A metric of each of `incidents()`."""
    return f"(max by (incident) ({_remembered(run(name))}) and on (incident) {incidents()})"


def or_zero(expression: str) -> str:
    """Zero only while the run is being scraped: no news is not good news."""
    return f"{expression} or 0 * max({run('run_info')})"


def _remembered(selector: str) -> str:
    return f"last_over_time({selector}[$__range] @ end())"
