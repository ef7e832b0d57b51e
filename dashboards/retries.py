"""How a request to Grafana or to a webhook is retried."""

from requests import Session
from requests.adapters import HTTPAdapter
from urllib3 import Retry

# These answers say that the request had no effect. One whose reply was lost may have had one.
RETRY = Retry(
    total=2,
    read=False,
    allowed_methods=None,
    status_forcelist=(408, 409, 412, 429, 503),
    backoff_factor=1,
    raise_on_status=False,
)


def with_retries(session: Session) -> Session:
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=RETRY))
    return session
