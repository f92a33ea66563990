"""Access to object storage through fsspec. Credentials come from the environment, and are never logged or stored."""

import difflib
import logging
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ssd.errors import UserError, brief, without_secrets
from ssd.files import write_atomically
from ssd.storage.ledger import States, digest_of, format_states, parse_states
from ssd.storage.run_folder import replaced_folder_name

log = logging.getLogger(__name__)
LEDGER = ".training.files"
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "oss": "oss"}  # the pip extra for each URL scheme
# The caller does the retrying, so the client should give up soon.
_S3_OPTIONS = {"config_kwargs": {"connect_timeout": 5, "read_timeout": 30, "retries": {"max_attempts": 1}}}
# ossfs reads only OSS_ENDPOINT itself, and is anonymous without these. The names are those of Alibaba's own tools.
_OSS_VARIABLES = {"key": "OSS_ACCESS_KEY_ID", "secret": "OSS_ACCESS_KEY_SECRET", "token": "OSS_SESSION_TOKEN"}


def is_url(location: str) -> bool:
    return "://" in location


def _default_options(scheme: str) -> dict[str, Any]:
    if scheme == "oss":
        return {option: os.environ[name] for option, name in _OSS_VARIABLES.items() if name in os.environ}
    return _S3_OPTIONS if scheme == "s3" else {}


def filesystem(url: str, flag: str) -> tuple[Any, str]:
    """Return the fsspec file system of a URL, and the path within it. `flag` names the option in error messages."""
    import fsspec

    scheme = url.partition("://")[0]
    try:
        options = _default_options(scheme) | fsspec.config.conf.get(scheme, {})
        # Another machine may write there, so listings must not be cached. ossfs fails without its cache, so that
        # stays on and is cleared before each use.
        return fsspec.core.url_to_fs(url, use_listings_cache=scheme == "oss", **options)
    except (ImportError, ValueError) as error:
        remedy = "Check the URL."
        if scheme in _EXTRAS:
            remedy = f'Install it with pip install "ssd-dali[{_EXTRAS[scheme]}]".'
        raise UserError(
            f"{flag} {without_secrets(url)}: there is no back end for it ({brief(error)}). {remedy}"
        ) from None


def read_error(url: str, flag: str, error: Exception) -> UserError:
    """Return the error to raise for a URL that could not be read."""
    cause = "there is no such file" if isinstance(error, FileNotFoundError) else brief(error)
    return UserError(
        f"{flag} {without_secrets(url)} can't be read: {cause}. Check the URL, the network and the credentials."
    )


def read_location(location: str, flag: str, published: Iterable[str] = ()) -> bytes:
    """Return the bytes of a local file or a URL. For a missing file, suggest a similar name from `published`."""
    name = without_secrets(location)
    path = Path(location).expanduser()
    if not is_url(location) and not path.is_file():
        remedy = f"Name a file in it, such as {path / 'best.pt'}." if path.is_dir() else "Check the path."
        if close := difflib.get_close_matches(location.lower(), published, n=1):
            remedy += f" Did you mean the published model {close[0]}?"
        raise UserError(f"{flag} {name} is {'a folder' if path.is_dir() else 'not there'}. {remedy}")
    return fetch(location, flag) if is_url(location) else path.read_bytes()


def fetch(url: str, flag: str) -> bytes:
    """Download a URL into memory. `flag` names the option in error messages."""
    storage, path = filesystem(url, flag)
    try:
        storage.invalidate_cache()
        return storage.cat_file(path)
    except Exception as error:  # each fsspec back end raises its own exception types
        raise read_error(url, flag, error) from None


class RemoteFolder:
    """The location that --sync-to names.

    Like a local run folder it has a ledger of the files that a run sent, and only those are ever overwritten or
    deleted.
    """

    def __init__(self, url: str) -> None:
        self.url = without_secrets(url)
        self._filesystem, root = filesystem(url, "--sync-to")
        self._root = root.rstrip("/")
        self.local_path = Path(root) if "file" in self._storage.protocol else None
        self._digest_cache: dict[
            str, tuple[str, str]
        ] = {}  # each file's stamp and digest, to avoid downloading it again

    @property
    def _storage(self) -> Any:
        """The file system, with its cached listings cleared."""
        self._filesystem.invalidate_cache()
        return self._filesystem

    def sizes(self) -> dict[str, int]:
        """Return the size in bytes of each file at the top level, by name. A missing folder counts as empty."""
        try:
            listing = self._storage.ls(self._root, detail=True)
        except FileNotFoundError:
            return {}
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in listing if entry["type"] == "file"}

    def download(self, name: str, target: Path) -> None:
        """Copy the remote file `name` to the local path `target`."""
        self._storage.get_file(f"{self._root}/{name}", str(target))

    @cached_property
    def recorded(self) -> States:
        """The remote ledger: for each file that a run sent, the digests that it may have."""
        try:
            return parse_states(self._storage.cat_file(f"{self._root}/{LEDGER}"))
        except FileNotFoundError:
            return {}

    def _digest(self, name: str) -> str | None:
        """Return the SHA-256 of a remote file, or None if it is missing."""
        try:
            stamp = self._storage.ukey(f"{self._root}/{name}")
        except FileNotFoundError:
            return None
        if self._digest_cache.get(name, [None])[0] != stamp:
            self._digest_cache[name] = stamp, digest_of(self._storage.cat_file(f"{self._root}/{name}"))
        return self._digest_cache[name][1]

    def _put(self, name: str, content: bytes) -> None:
        if self.local_path:  # an object store replaces a file atomically, but a disk needs a rename
            (self.local_path / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.local_path / name, content)
        else:
            self._storage.pipe_file(f"{self._root}/{name}", content)

    def send(self, name: str, content: bytes) -> None:
        """Upload a file unless it is there already. A different file that no run sent is backed up first."""
        before = self._digest(name)
        after = digest_of(content)
        if before and before != after and before not in self.recorded.get(name, []):
            self.set_aside([name], copy=True)  # copied and not moved, so that last.pt is never missing
        self.recorded[name] = [before, after]
        self._put(LEDGER, format_states(self.recorded).encode())
        if before != after:
            self._put(name, content)
            self._digest_cache[name] = self._storage.ukey(f"{self._root}/{name}"), after

    def remove(self, name: str) -> None:
        """Delete a remote file, but only if it is exactly as a run sent it."""
        digest = self._digest(name)
        if digest and digest in self.recorded.get(name, []):
            self._storage.rm_file(f"{self._root}/{name}")
            del self.recorded[name]

    def set_aside(self, names: Sequence[str], copy: bool = False) -> None:
        """Move or copy remote files into a `replaced-*` subfolder, and warn about it."""
        subfolder = replaced_folder_name()
        while any(self._storage.exists(f"{self._root}/{subfolder}/{name}") for name in names):
            subfolder += "+"
        for name in names:
            source = f"{self._root}/{name}"
            target = f"{self._root}/{subfolder}/{name}"
            self._storage.makedirs(target.rpartition("/")[0], exist_ok=True)
            transfer = self._storage.cp_file if copy else self._storage.mv
            transfer(source, target)
        log.warning(f"In {self.url}, the earlier {', '.join(names)} can now be found in {subfolder}.")
