"""Downloading a file once, whole and verified."""

from __future__ import annotations

import hashlib
import zlib
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock
from rich.console import Console
from rich.progress import wrap_file

from .errors import DataError, log
from .idx import open_unpacked
from .text import MB

MAX_DOWNLOAD_BYTES = 64 * MB
TIMEOUT_SECONDS = 30


def is_intact(path: Path, sha256: str) -> bool:
    """The checksum is of the unpacked content, which is the same however a mirror has packed it."""
    try:
        with open_unpacked(path) as file:
            return hashlib.sha256(file.read(MAX_DOWNLOAD_BYTES + 1)).hexdigest() == sha256
    except (OSError, EOFError, zlib.error):
        return False


def fetch(url: str, target: Path, sha256: str) -> None:
    """Make `target` an intact copy of `url`. Of several processes, one downloads and the others wait."""
    if is_intact(target, sha256):
        return
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(".download.lock")):
            if not is_intact(target, sha256):
                _replace(url, target, sha256)
    except (OSError, HTTPException, ValueError) as error:
        raise DataError(f"Downloading {url} to {target.parent} failed: {error}.") from None


def _replace(url: str, target: Path, sha256: str) -> None:
    if target.exists():
        log.warning("%s is damaged, and is downloaded again.", target)
    log.info("Downloading %s to %s.", url, target.parent)
    partial = target.with_name(f".{target.name}.part")
    try:
        partial.write_bytes(_get(url, target.name))
        if not is_intact(partial, sha256):
            raise ValueError("the checksum is wrong, so the file is cut off or is another one")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _get(url: str, title: str) -> bytes:
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        total = int(response.headers.get("Content-Length") or 0)
        raw = bytearray()
        with wrap_file(response, total, description=title, console=Console(stderr=True)) as shown:
            while max(total, len(raw)) <= MAX_DOWNLOAD_BYTES and (chunk := shown.read(2**16)):
                raw += chunk
    if max(total, len(raw)) > MAX_DOWNLOAD_BYTES:
        raise ValueError(f"it is larger than {MAX_DOWNLOAD_BYTES // MB} MB")
    return bytes(raw)
