"""`feedline profile`."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stdout

from feedline.cli import targets
from feedline.cli.output import UsageError, print_json
from feedline.cli.reading import positive
from feedline.loader import Loader
from feedline.loader.profile import HasLoader, measure

SUMMARY = "Profile the pipe or loader that a function returns, and name its bottleneck."
EXAMPLE = "Example: feedline profile train:make_loader --seconds 30 --html profile.html"


def _workers(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor auto")
    return text if text == "auto" else int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_argument(parser)
    parser.add_argument("--items", type=positive, metavar="N", help="stop after this many items")
    parser.add_argument(
        "--seconds", type=float, metavar="S", help="stop after this long (default: 10, without --items)"
    )
    parser.add_argument("--workers", type=_workers, metavar="N", help="run a pipe on this many workers, or on auto")
    parser.add_argument("--html", metavar="FILE", help="write a page with a timeline")
    parser.add_argument("--trace", metavar="FILE", help="write a Chrome trace")


def run(arguments: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        pipeline = targets.build(arguments.target)
        if arguments.workers is not None:
            if isinstance(pipeline, Loader | HasLoader):
                raise UsageError(f"--workers is for a pipe, and {arguments.target} gives a loader, which has its own.")
            pipeline = Loader(pipeline, workers=arguments.workers)
        report = measure(pipeline, arguments.items, arguments.seconds)
    if arguments.json:
        print_json(report.to_dict())
    else:
        print(report)
    if arguments.html:
        report.save_html(arguments.html)
    if arguments.trace:
        report.save_trace(arguments.trace)
    return 0
