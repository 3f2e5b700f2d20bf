"""Downloads a data set's file with pooch, which names it only after its checksum matches."""

from pathlib import Path
from typing import Any

import pooch
import requests

from srwm_smt import storage
from srwm_smt.errors import InputError, summary

_CHECKSUMS = Path(__file__).with_name("checksums.txt")
_RETRIES = 3


def download(base_url: str, name: str, folder: Path) -> None:
    """Saves `base_url`/`name` in `folder`, and verifies it if checksums.txt lists that name."""
    files = pooch.create(folder, base_url, registry={name: None}, retry_if_failed=_RETRIES)
    files.load_registry(_CHECKSUMS)
    downloader = pooch.HTTPDownloader(True, chunk_size=1 << 16, hooks={"response": _check_response})
    with storage.lock(folder / ".lock"):  # So that processes that start together download once.
        try:
            files.fetch(name, downloader=downloader)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{files.get_url(name)} could not be downloaded ({summary(error)}). Run the "
                f"command again, or fetch the file yourself and save it as {folder / name}."
            ) from None
    (folder / name).chmod(folder.stat().st_mode & 0o666)  # pooch lets only the owner read it.


def _check_response(response: requests.Response, **_: Any) -> None:
    """Without a checksum, a login page or an empty reply would be saved as the file."""
    is_page = response.headers.get("Content-Type", "").startswith("text/html")
    if response.status_code == 200 and (is_page or response.headers.get("Content-Length") == "0"):
        raise ValueError(f"the server sent {'a web page' if is_page else 'an empty file'}")
