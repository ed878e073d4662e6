"""How long a server asks its client to wait. Services announce that in several ways."""

import email.utils
import re
import time
from collections.abc import Mapping

_NUMBER = re.compile(r"\d{1,18}(?:\.\d*)?")
# No pause is this long, so a larger number is a time in seconds since 1970.
_A_DATE = 1e9


def asked_pause(status: int, headers: Mapping[str, str]) -> float | None:
    """The seconds to wait after a refusal, or `None` if the server does not say.

    >>> asked_pause(429, {"RateLimit": '"resolvers";r=0;t=45'})
    45.0
    """
    named = {name.lower(): value.strip() for name, value in headers.items()}
    if text := named.get("retry-after"):
        if _NUMBER.fullmatch(text):
            return float(text)
        if (date := email.utils.parsedate_tz(text)) is not None:
            return max(email.utils.mktime_tz(date) - time.time(), 0.0)
    for name in ("retry-after-ms", "x-ms-retry-after-ms"):
        if _NUMBER.fullmatch(named.get(name, "")):
            return float(named[name]) / 1000
    # Quotas are described in every reply. They are the reason for this one if they are used up, or if it is a 429.
    quotas = [(left, reset) for left, reset in _quotas(named) if _NUMBER.fullmatch(reset)]
    resets = [reset for left, reset in quotas if left == "0"] or [reset for _, reset in quotas if status == 429]
    return max(map(_from_now, resets), default=None)


def _quotas(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """What is left of each quota, and when it is renewed."""
    found = [
        (headers.get(f"{prefix}-remaining", ""), headers.get(f"{prefix}-reset", ""))
        for prefix in ("ratelimit", "x-ratelimit", "x-rate-limit")
    ]
    # The IETF's drafts have `"name";r=0;t=45` for each quota, and earlier `limit=9, remaining=0, reset=45` for one.
    text = headers.get("ratelimit", "")
    for quota in text.split(",") if ";" in text else [text]:
        fields = dict(re.findall(r"(\w+)\s*=\s*([\d.]+)", quota))
        found.append((fields.get("r", fields.get("remaining", "")), fields.get("t", fields.get("reset", ""))))
    return found


def _from_now(reset: str) -> float:
    seconds = float(reset)
    if seconds > 1000 * _A_DATE:
        seconds /= 1000
    return max(seconds - time.time(), 0.0) if seconds > _A_DATE else seconds
