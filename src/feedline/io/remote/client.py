"""Requests for one URL that are tried again, and whose failures are safe to show."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from feedline.core import events
from feedline.core.checks import non_negative, seconds
from feedline.io.remote.endpoint import Cancellation, Endpoint
from feedline.io.remote.errors import Fault, NetworkError
from feedline.io.remote.urls import is_web, redact, scrub

T = TypeVar("T")

TIMEOUT = 30.0
RETRIES = 8
FIRST_WAIT, LONGEST_WAIT = 0.125, 30.0
LONGEST_RETRY_AFTER = 600.0

_ADVICE = {
    401: "Pass credentials in storage_options.",
    403: "Check the credentials in storage_options, and that a signed URL has not expired.",
    404: "Check the URL.",
}

_log = logging.getLogger("feedline")


class Client:
    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self.url = url
        self.options = dict(storage_options or {})
        timeout = seconds("storage_options['timeout']", self.options.pop("timeout", TIMEOUT))
        self.retries = non_negative("storage_options['retries']", self.options.pop("retries", RETRIES))
        self.endpoint = _endpoint(url)(url, self.options, timeout)

    def call(self, verb: str, request: Callable[[Cancellation], T], cancellation: Cancellation) -> T:
        failures = 0
        while True:
            try:
                return request(cancellation)
            except Fault as caught:
                fault = caught
            failures += 1
            self.recover(f"{verb} {redact(self.url)}", fault, failures, cancellation)

    def recover(self, task: str, fault: Fault, failures: int, cancellation: Cancellation) -> None:
        """Wait until the next attempt is due, or give up.

        Call this outside the `except` block, or the fault would be chained to the error with its secrets in it.
        """
        cancellation.check()
        reason, asked = self.reason(fault), fault.pause or 0.0
        if fault.lasting:
            message = f"{reason}.\n{_ADVICE.get(fault.status or 0, 'Check the URL and storage_options.')}"
        elif failures > self.retries:
            message = (
                f"{reason}, and {self.retries} retries did not help.\n"
                "Check the connection, or raise 'retries' or 'timeout' in storage_options."
            )
        elif asked > LONGEST_RETRY_AFTER:
            message = f"{reason}, and asks for a pause of {asked:,.0f} s.\nResume the job after that time."
        else:
            # The jitter keeps ranks from coming back together, and must not come from the global generator.
            backoff = min(FIRST_WAIT * 2 ** min(failures - 1, 20), LONGEST_WAIT) * (1 - os.urandom(1)[0] / 512)
            wait = max(asked, backoff)
            level = logging.WARNING if wait >= 2 else logging.INFO
            _log.log(level, "Could not %s: %s. Trying again in %.1f s.", task, reason, wait)
            events.count("retries")
            cancellation.sleep(wait)
            return
        error = NetworkError(f"Could not {task}: {message}")
        error.status = fault.status
        raise error

    def reason(self, fault: Fault) -> str:
        """The fault's text without secrets."""
        return scrub(str(fault), self.url, self.options).strip().rstrip(".")


def _endpoint(url: str) -> Callable[[str, Mapping[str, Any], float], Endpoint]:
    if is_web(url):
        from feedline.io.remote.web import Web

        return Web
    if url.startswith(("s3://", "s3a://")):
        from feedline.io.remote.s3 import S3

        return S3
    if url.startswith(("gs://", "gcs://")) and "::" not in url:
        from feedline.io.remote.gcs import GCS

        return GCS
    if url.startswith("hf://"):
        from feedline.io.remote.hub import Hub

        return Hub
    from feedline.io.remote.filesystems import FileSystem

    return FileSystem
