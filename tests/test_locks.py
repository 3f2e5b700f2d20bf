"""The locks of runs, sweeps and downloads, on disks with and without the kernel's."""

import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pooch
import pytest

from srwm_smt import InputError, storage
from srwm_smt.data import download
from srwm_smt.run_folder import RunFolder
from srwm_smt.sweeps import launch


@pytest.fixture(params=["", "ENOLCK", "EOPNOTSUPP", "ENOSYS"], autouse=True)
def _disk(request, monkeypatch):
    def flock(*_):
        code = getattr(errno, request.param)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(storage, "_RENEW_SECONDS", 0.2)
    if request.param:
        monkeypatch.setattr(fcntl, "flock", flock)


def test_only_a_second_run_is_refused(tmp_path):
    with RunFolder.at(tmp_path).locked() as check:
        with pytest.raises(InputError, match="Another run"), RunFolder.at(tmp_path).locked():
            pass
        check()
    with RunFolder.at(tmp_path).locked() as check:
        check()


def test_shards_sum_up_in_turn(tmp_path):
    events = []

    def sum_up(_):
        with launch._one_at_a_time(tmp_path):
            events.append("in")
            time.sleep(0.3)
            events.append("out")

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(sum_up, range(2)))
    assert events == ["in", "out"] * 2


def test_two_downloads_fetch_a_file_once(tmp_path, monkeypatch):
    calls = []

    def fetch(_, url, partial, pooch):
        calls.append(url)
        Path(partial).write_text(url)
        time.sleep(0.3)

    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", fetch)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda x: download.download(x, "file", tmp_path), "ab"))
    assert [(tmp_path / "file").read_text()] == calls
