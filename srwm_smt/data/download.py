"""Downloads one file: with progress, resumption, retries, and no half-written result."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import requests
from tqdm.auto import tqdm

from srwm_smt import storage
from srwm_smt.errors import InputError, summary

_TRIES = 5
_FIRST_WAIT_SECONDS = 1.0
_TIMEOUT_SECONDS = 30
_BLOCK_SIZE = 1 << 16
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


class _Interrupted(Exception):
    """A failure that another try may get past."""


def download(url: str, path: Path, check: Callable[[Path], object]) -> None:
    """Saves `url` as `path`, once `check` has accepted the whole file.

    Until then the bytes lie in a hidden file beside it, from which a later call goes on.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, version, lock = (path.with_name(f".{path.name}.{x}") for x in ("part", "tag", "lock"))
    with storage.lock(lock):
        if path.exists():  # Another process has fetched it meanwhile.
            return
        try:
            _fetch_with_retries(url, partial, version)
        except (_Interrupted, requests.RequestException) as error:
            raise InputError(
                f"{url} could not be downloaded ({summary(error)}). Run the command again to go "
                f"on, or fetch the file yourself and save it as {path}."
            ) from None
        version.unlink(missing_ok=True)
        try:
            check(partial)
        except InputError as error:
            partial.unlink()
            cause = str(error).replace(str(partial), path.name)
            raise InputError(f"What {url} sent is not the data set: {cause}") from None
        os.replace(partial, path)


def _fetch_with_retries(url: str, partial: Path, version: Path) -> None:
    """Gives up after several tries in a row that get no further."""
    failures, most = 0, _size(partial)
    while True:
        try:
            return _fetch(url, partial, version)
        except (
            _Interrupted,
            requests.ConnectionError,
            requests.Timeout,
            requests.exceptions.ChunkedEncodingError,
        ):
            failures, most = 1 if _size(partial) > most else failures + 1, max(most, _size(partial))
            if failures == _TRIES:
                raise
            time.sleep(_FIRST_WAIT_SECONDS * 2 ** (failures - 1))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch(url: str, partial: Path, version: Path) -> None:
    headers, start = {"Accept-Encoding": "identity"}, _size(partial)
    if start:
        headers["Range"] = f"bytes={start}-"
        if _size(version):  # If the file has changed since, the server sends all of it.
            headers["If-Range"] = version.read_text()
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        status, sent = response.status_code, response.headers
        if status in _WORTH_RETRYING:
            raise _Interrupted(f"HTTP {status}")
        continues = re.match(rf"bytes {start}-\d+/(\d+)", sent.get("Content-Range", ""))
        if status == 416 or (status == 206 and not continues):
            partial.unlink(missing_ok=True)
            raise _Interrupted("the server cannot resume it")
        response.raise_for_status()
        if sent.get("Content-Type", "").startswith("text/html"):
            raise requests.RequestException("the server sent a web page")
        if status == 206 and continues:
            total = int(continues[1])
        else:
            start, total = 0, int(sent.get("Content-Length", 0))
            tag = sent.get("ETag", "W/")
            version.write_text(sent.get("Last-Modified", "") if tag.startswith("W/") else tag)
        name = url.rpartition("/")[2]
        with (
            partial.open("ab" if start else "wb") as file,
            tqdm(desc=name, total=total or None, initial=start, unit="B", unit_scale=True) as bar,
        ):
            for block in response.iter_content(_BLOCK_SIZE):
                bar.update(file.write(block))
    if _size(partial) < total:
        raise _Interrupted("the connection closed early")
