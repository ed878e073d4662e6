"""Keeping names from data files harmless on their way to a terminal or a log.

A member of an archive can be named with escape codes or line breaks, which a terminal would obey.
"""

import logging


def printable(text: str) -> str:
    r"""Escape what a terminal would obey, or could not encode.

    >>> printable("a\x1b[2J\n")
    'a\\x1b[2J\\n'
    """
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """`printable` for a message of several lines."""
    return "\n".join(map(printable, text.split("\n")))


def _escape(record: logging.LogRecord) -> bool:
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = printable(message), ()
    return True


log = logging.getLogger("feedline")
"""The package's one logger. Each of its messages is a single printable line."""
log.addFilter(_escape)
