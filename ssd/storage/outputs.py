"""Recognising our own output folders, so that nothing that a run has drawn or written is taken for a user's data."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

LEDGER_SUFFIX = ".files"  # a mode's ledger is named .MODE.files
# A change is noted before it is made, with the state before it. After a kill, one of the two is true.
STATES_KEPT = 2
States = dict[str, list[str | None]]  # by name, the digests that the file may have. None stands for no file.


def parse_states(content: bytes) -> States:
    """Read a ledger, in which each line is `[name, digest]`."""
    states: States = {}
    for line in content.splitlines():
        with suppress(ValueError, TypeError):  # a kill can leave half a line
            name, digest = json.loads(line)
            if not {"..", "/"} & set(PurePosixPath(name).parts):
                states[name] = [*states.get(name, []), digest][-STATES_KEPT:]
    return {name: digests for name, digests in states.items() if any(digests)}


def own_outputs(folder: str, names: Iterable[str]) -> set[str]:
    """Return those of a folder's entries, given by their `names`, that one of its ledgers lists as ours."""
    names, own = list(names), set()
    for name in names:
        if name.startswith(".") and name.endswith(LEDGER_SUFFIX):
            with suppress(OSError):
                own |= {path.partition("/")[0] for path in parse_states(Path(folder, name).read_bytes())}
    if own:
        return own | {name for name in names if name.startswith("replaced-")}
    with suppress(OSError):  # the first release kept no ledger, but no other config.yaml has this key
        if "summary.json" in names and b"\nlocal_rank:" in Path(folder, "config.yaml").read_bytes():
            return set(names)
    return set()


def without_own_outputs(paths: Iterable[str], top: str) -> list[str]:
    """Leave out the files that lie in our output folders below the folder `top`."""
    own_by_folder: dict[str, set[str]] = {}

    def is_own(path: str) -> bool:
        folder, name = os.path.split(path)
        if len(folder) <= len(top):
            return False
        if folder not in own_by_folder:
            own_by_folder[folder] = own_outputs(folder, os.listdir(folder))
        return name in own_by_folder[folder] or is_own(folder)

    return [path for path in paths if not is_own(path)]
