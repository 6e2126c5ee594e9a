"""The `hierloss` command: arguments in, errors out. Nothing heavy is imported before a command needs it."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from hierloss._cli.arguments import parse


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Bad input gives one message and status 1; HIERLOSS_TRACEBACK=1 shows where it arose."""
    arguments = parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' texts need not fit the terminal's encoding
    # Leaving through an exception lets half-written files be removed. Lightning alone would exit with 0.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    plain, warnings.formatwarning = warnings.formatwarning, _as_one_line
    try:
        from hierloss._cli import commands

        getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would report it on exit
    except (ValueError, OSError) as error:
        if os.environ.get("HIERLOSS_TRACEBACK"):
            raise
        print(f"hierloss: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
        warnings.formatwarning = plain
    return 0


def _as_one_line(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"hierloss: warning: {message}\n"
