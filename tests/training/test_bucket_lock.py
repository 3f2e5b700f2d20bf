"""A bucket's lock, when a write is slow to arrive and another process gets there first."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from srwm_smt import InputError, storage
from tests.bucket import Bucket, bucket  # noqa: F401


@pytest.fixture
def path(bucket):  # noqa: F811
    return storage.as_path(f"{bucket}/run/.lock")


@contextlib.contextmanager
def next_write_held_up():
    """Yields an event that is set once that write is on its way. It arrives when the block ends."""
    store, writes = Bucket.store, itertools.count()
    sent, arrives = threading.Event(), threading.Event()

    def slow(*arguments):
        if next(writes) == 0:
            sent.set()
            arrives.wait(60)
        return store(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bucket, "store", slow)
        try:
            yield sent
        finally:
            arrives.set()


@pytest.mark.parametrize("left", [None, "by a run that was killed"])
def test_of_two_that_find_the_lock_free_or_stale_only_one_takes_it(path, left):
    def take_and_release():
        with storage.lock(path, "Taken."):
            pass

    if left:
        path.write_text(left)
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as held:
        with next_write_held_up() as sent:
            slow = thread.submit(take_and_release)
            assert sent.wait(60)
            check = held.enter_context(storage.lock(path, "Lost."))
        with pytest.raises(InputError, match="Taken"):
            slow.result()
        check()
    assert not path.exists()


def test_a_late_renewal_does_not_take_the_lock_back(path):
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        check_first = first.enter_context(storage.lock(path, "Lost."))
        with next_write_held_up() as sent:
            assert sent.wait(60)
            check_second = second.enter_context(storage.lock(path, "Taken."))
        with pytest.raises(InputError, match="Lost"):
            check_first()
        first.close()  # It waits for that renewal.
        check_second()


def test_a_refused_write_is_an_error_that_names_the_lock(path, monkeypatch):
    monkeypatch.setattr("tests.bucket._Api.change", lambda self, *_: self.reply(403, b"{}"))
    with pytest.raises(OSError, match=r"run/\.lock could not be written.*403"), storage.lock(path):
        pass
