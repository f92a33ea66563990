"""The command line's entry point: it parses the arguments, runs the mode, and turns errors into exit statuses."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:
    # NVIDIA's scripts run `python ssd/main.py`. That puts ssd/ on sys.path, but the imports need its parent.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from ssd.console import printable, say
from ssd.errors import Stopped, UserError, requiring_dependencies


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return the exit status.

    The status is 0 on success, 2 for a user's mistake, and 128 plus the signal's number after a signal.
    """
    try:
        with requiring_dependencies("The command line"):
            from ssd.cli import parse
            from ssd.launch import run
        run(lambda: parse(sys.argv[1:] if arguments is None else arguments), owns_process=arguments is None)
    except UserError as error:
        say(f"Error: {printable(str(error))}\n", sys.stderr)
        return 2
    except Stopped as stop:
        return stop.status
    except KeyboardInterrupt:
        say("Interrupted.\n", sys.stderr)
        return 130
    finally:
        say("", sys.stdout)  # this flushes the text that --help leaves in the buffer
    return 0


if __name__ == "__main__":
    sys.exit(main())
