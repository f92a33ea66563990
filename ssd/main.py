"""The command line's entry: parse, pick the mode, and turn a user's mistake into status 2."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:
    # As `python ssd/main.py`, which is how NVIDIA's scripts call it, the path holds ssd/ and not its parent.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from ssd.console import printable, say
from ssd.errors import Stopped, UserError, requiring_dependencies


def main(arguments: Sequence[str] | None = None) -> int:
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
        say("", sys.stdout)  # --help leaves its text in the buffer
    return 0


if __name__ == "__main__":
    sys.exit(main())
