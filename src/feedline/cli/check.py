"""`feedline check`."""

from __future__ import annotations

import argparse
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from feedline.cli import reading
from feedline.cli.output import one_line, print_json
from feedline.core.errors import FeedlineError
from feedline.core.progress import progress_bar
from feedline.core.terminal import printable
from feedline.insight.text import counted
from feedline.io.braces import expand_braces
from feedline.io.listing import list_files
from feedline.io.remote import redact
from feedline.pipe.sources import items

SUMMARY = "Read files through, and list each one that is damaged or missing."
EXAMPLE = "Example: feedline check 'data/train-{000..099}.tar'. The exit status is 1 if any file is listed."

_MOST_LISTED = 5
_ADVICE_TO_SKIP = re.compile(r' Pass on_error="skip"[^.]*\.|, or (pass )?on_error="skip"[^.]*')


@dataclass
class _Finding:
    path: str
    format: str | None = None
    records: int = 0
    error_count: int = 0
    errors: list[str] = field(default_factory=list)

    def note(self, error: Exception) -> None:
        self.error_count += 1
        if len(self.errors) < _MOST_LISTED:
            self.errors.append(reading.with_flags(_ADVICE_TO_SKIP.sub("", one_line(error))))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_arguments(parser)
    parser.add_argument("--decode", action="store_true", help="decode each sample's fields too, such as its images")
    parser.add_argument(
        "-j", "--jobs", type=reading.positive, default=4, metavar="N", help="files read at once (default: 4)"
    )


def run(arguments: argparse.Namespace) -> int:
    paths, findings = _listed(arguments)
    checked = items(paths).threadpool_map(lambda path: _check(path, arguments), max_workers=arguments.jobs)
    with _skips_unlogged(), progress_bar("Checking", len(paths)) as show:
        for finding in [] if arguments.json else findings:
            _print(finding)
        for done, finding in enumerate(checked, 1):
            findings.append(finding)
            show(done)
            if not arguments.json:
                _print(finding)
    damaged = [finding.path for finding in findings if finding.error_count]
    records = sum(finding.records for finding in findings)
    if arguments.json:
        print_json({"damaged": damaged, "records": records, "files": [asdict(finding) for finding in findings]})
    else:
        verdict = f"{len(damaged):,} damaged or missing" if damaged else "none damaged"
        print(f"{counted(len(findings), 'file')}, {verdict}. {counted(records, 'record')} read.")
    return 1 if damaged else 0


def _listed(arguments: argparse.Namespace) -> tuple[list[str], list[_Finding]]:
    """The files that there are. One that is missing from a set is a finding, and the others are still read."""
    try:
        return reading.list_paths(arguments), []
    except FileNotFoundError:
        paths: list[str] = []
        missing = []
        for name in (name for pattern in arguments.paths for name in expand_braces(pattern)):
            try:
                paths += list_files(name, arguments.storage_options).paths
            except FileNotFoundError:
                missing.append(_Finding(redact(name), error_count=1, errors=["It is missing."]))
        if not paths:
            raise
        return list(dict.fromkeys(paths)), missing


def _check(path: str, arguments: argparse.Namespace) -> _Finding:
    finding = _Finding(redact(path))
    try:
        finding.format = format = reading.format_of(path, arguments)
        pipe = reading.records(path, format, arguments, on_error=finding.note, max_skips=None)
        if arguments.decode and format in reading.PACKED:
            pipe = pipe.decode(on_error=finding.note, max_skips=None)
        for _ in pipe:
            finding.records += 1
    except (FeedlineError, OSError) as error:
        finding.note(error)
    return finding


def _print(finding: _Finding) -> None:
    if finding.error_count:
        more = finding.error_count - len(finding.errors)
        lines = [*finding.errors, f"And {counted(more, 'more error')}."] if more else finding.errors
        print(f"DAMAGED {printable(finding.path)}", *lines, sep="\n  ", flush=True)
    elif not finding.records:
        print(f"empty   {printable(finding.path)}", flush=True)


@contextmanager
def _skips_unlogged() -> Iterator[None]:
    log = logging.getLogger("feedline")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
