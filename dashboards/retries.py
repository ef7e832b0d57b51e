"""How a request to Grafana or to a webhook is retried."""

from collections.abc import Callable
from typing import Any

from requests import Session
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import MaxRetryError

LONGEST_WAIT_SECONDS = 60

# These answers say that the request had no effect. One whose reply was lost may have had one.
_SETTINGS: dict[str, Any] = {
    "total": 2,
    "read": False,
    "allowed_methods": None,
    "status_forcelist": (408, 409, 412, 429, 503),
    "backoff_factor": 1,
    "raise_on_status": False,
}
RETRY = Retry(**_SETTINGS)


def _aloud(say: Callable[[str], None]) -> Retry:
    class Aloud(Retry):
        def increment(
            self, method: str | None = None, url: str | None = None, *args: Any, **kwargs: Any
        ) -> Any:
            response = kwargs.get("response")
            seconds = 0 if response is None else self.get_retry_after(response) or 0
            if seconds > LONGEST_WAIT_SECONDS:
                say(f"the server asks for a pause of {seconds:.0f} s. Try again after that.")
                raise MaxRetryError(kwargs["_pool"], url or "")  # urllib3 then returns the response
            retry = super().increment(method, url, *args, **kwargs)
            if seconds:
                say(f"the server is busy: waiting {seconds:.0f} s, as it asks.")
            return retry

    return Aloud(**_SETTINGS)


def with_retries(session: Session, say: Callable[[str], None] | None = None) -> Session:
    """With `say` a person is waiting, who is told of each pause and spared a long one."""
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=_aloud(say) if say else RETRY))
    return session
