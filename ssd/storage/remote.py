"""Object storage, through fsspec. Credentials come from the environment, and are never logged or stored."""

import difflib
import logging
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ssd.errors import UserError, brief, without_secrets
from ssd.files import write_whole
from ssd.storage.ledger import States, digest_of, format_states, parse_states
from ssd.storage.run_folder import replaced_folder_name

log = logging.getLogger(__name__)
LEDGER = ".training.files"
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "oss": "oss"}
# Retrying is the caller's, so the client should give up soon.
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
    import fsspec

    scheme = url.partition("://")[0]
    try:
        options = _default_options(scheme) | fsspec.config.conf.get(scheme, {})
        # Another machine may write there, so no listing may be kept. ossfs fails without its cache, which is
        # therefore cleared before each use.
        return fsspec.core.url_to_fs(url, use_listings_cache=scheme == "oss", **options)
    except (ImportError, ValueError) as error:
        remedy = (
            f'Install it with pip install "ssd-dali[{_EXTRAS[scheme]}]".' if scheme in _EXTRAS else "Check the URL."
        )
        raise UserError(
            f"{flag} {without_secrets(url)}: there is no back end for it ({brief(error)}). {remedy}"
        ) from None


def unreachable(url: str, flag: str, error: Exception) -> UserError:
    cause = "there is no such file" if isinstance(error, FileNotFoundError) else brief(error)
    return UserError(
        f"{flag} {without_secrets(url)} can't be read: {cause}. Check the URL, the network and the credentials."
    )


def read_location(location: str, flag: str, published: Iterable[str] = ()) -> bytes:
    name, path = without_secrets(location), Path(location).expanduser()
    if not is_url(location) and not path.is_file():
        remedy = f"Name a file in it, such as {path / 'best.pt'}." if path.is_dir() else "Check the path."
        if close := difflib.get_close_matches(location.lower(), published, n=1):
            remedy += f" Did you mean the published model {close[0]}?"
        raise UserError(f"{flag} {name} is {'a folder' if path.is_dir() else 'not there'}. {remedy}")
    return fetch(location, flag) if is_url(location) else path.read_bytes()


def fetch(url: str, flag: str) -> bytes:
    storage, path = filesystem(url, flag)
    try:
        storage.invalidate_cache()
        return storage.cat_file(path)
    except Exception as error:  # each back end has its own kinds
        raise unreachable(url, flag, error) from None


class RemoteFolder:
    """The place that --sync-to names. It has a ledger too, and loses no file but those that a run sent."""

    def __init__(self, url: str) -> None:
        self.url = without_secrets(url)
        self._filesystem, root = filesystem(url, "--sync-to")
        self._root = root.rstrip("/")
        self.local_path = Path(root) if "file" in self._storage.protocol else None
        self._checked: dict[str, tuple[str, str]] = {}  # stamp and digest, which spare a download

    @property
    def _storage(self) -> Any:
        self._filesystem.invalidate_cache()
        return self._filesystem

    def sizes(self) -> dict[str, int]:
        try:
            listing = self._storage.ls(self._root, detail=True)
        except FileNotFoundError:
            return {}
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in listing if entry["type"] == "file"}

    def download(self, name: str, target: Path) -> None:
        self._storage.get_file(f"{self._root}/{name}", str(target))

    @cached_property
    def recorded(self) -> States:
        try:
            return parse_states(self._storage.cat_file(f"{self._root}/{LEDGER}"))
        except FileNotFoundError:
            return {}

    def _digest(self, name: str) -> str | None:
        try:
            stamp = self._storage.ukey(f"{self._root}/{name}")
        except FileNotFoundError:
            return None
        if self._checked.get(name, [None])[0] != stamp:
            self._checked[name] = stamp, digest_of(self._storage.cat_file(f"{self._root}/{name}"))
        return self._checked[name][1]

    def _put(self, name: str, content: bytes) -> None:
        if self.local_path:  # a store replaces an object whole by itself; a disk does not
            (self.local_path / name).parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.local_path / name, content)
        else:
            self._storage.pipe_file(f"{self._root}/{name}", content)

    def send(self, name: str, content: bytes) -> None:
        before, after = self._digest(name), digest_of(content)
        if before and before != after and before not in self.recorded.get(name, []):
            self.set_aside([name], copy=True)  # not moved, so that a last.pt is there at every moment
        self.recorded[name] = [before, after]
        self._put(LEDGER, format_states(self.recorded).encode())
        if before != after:
            self._put(name, content)
            self._checked[name] = self._storage.ukey(f"{self._root}/{name}"), after

    def remove(self, name: str) -> None:
        """Only a file that is as a run sent it."""
        digest = self._digest(name)
        if digest and digest in self.recorded.get(name, []):
            self._storage.rm_file(f"{self._root}/{name}")
            del self.recorded[name]

    def set_aside(self, names: Sequence[str], copy: bool = False) -> None:
        kept = replaced_folder_name()
        while any(self._storage.exists(f"{self._root}/{kept}/{name}") for name in names):
            kept += "+"
        for name in names:
            source, target = f"{self._root}/{name}", f"{self._root}/{kept}/{name}"
            self._storage.makedirs(target.rpartition("/")[0], exist_ok=True)
            (self._storage.cp_file if copy else self._storage.mv)(source, target)
        log.warning(f"In {self.url}, the earlier {', '.join(names)} can now be found in {kept}.")
