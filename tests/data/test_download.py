"""`srwm-smt data` against a loopback server."""

import hashlib
import http.server
import re
import threading
import types

import pooch
import pytest

from srwm_smt import InputError, cli, prepare_data
from srwm_smt.data import download, published
from tests.data.test_published import MNIST

STORY = b"Once upon a time.\n<|endoftext|>\n" * 8192
STORIES = {"TinyStories-train.txt": STORY, "TinyStories-valid.txt": b"The end."}
PAGES = ("page", "redirect")


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, after acting out `server.faults`, one for each request."""

    def do_GET(self):
        server = self.server
        fault = server.faults.pop(0) if server.faults else None
        content = b"" if fault == "empty" else server.files[self.path[1:]]
        server.requests.append(self.path)
        if fault in (404, 503):
            return self.send_error(fault)
        self.send_response(302 if fault == "redirect" else 200)
        self.send_header("Location", self.path)
        self.send_header("Content-Type", f"text/{'html' if fault in PAGES else 'plain'}")
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content[: 2**16] if fault == "cut" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(pooch.core, "time", types.SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests = STORIES | MNIST, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def visible(folder):
    return {x.name: x.read_bytes() for x in folder.iterdir() if not x.name.startswith(".")}


def test_the_command_downloads_once_and_says_what_is_there(server, tmp_path, capsys, monkeypatch):
    lines = (f"{name} {hashlib.sha256(x).hexdigest()}\n" for name, x in MNIST.items())
    (tmp_path / "checksums").write_text("".join(lines))
    monkeypatch.setattr(download, "_CHECKSUMS", tmp_path / "checksums")
    for _ in range(2):
        cli.main(
            ["data", "mnist", "tinystories", f"--data_dir={tmp_path}", f"--mirror={server.url}/"]
        )
        printed = capsys.readouterr().out
        assert "mnist: 6 images of 2 classes" in printed
        assert f"tinystories: {18 * 8192 + 9:,} tokens" in printed
    assert (visible(tmp_path / "mnist"), visible(tmp_path / "tinystories")) == (MNIST, STORIES)
    assert len(server.requests) == 6
    modes = {(tmp_path / "mnist" / name).stat().st_mode for name in MNIST}
    assert modes == {(tmp_path / "checksums").stat().st_mode}


def test_every_download_but_tinystories_has_a_checksum():
    listed = re.findall(r"^(\S+) [0-9a-f]{64}$", download._CHECKSUMS.read_text(), re.MULTILINE)
    files = {name for x in published.PUBLICATIONS.values() if x.url for name in x.files}
    assert set(listed) == files - STORIES.keys()


@pytest.mark.parametrize("faults", [["cut", 503, "cut"], ["redirect"] * 5])
def test_a_broken_transfer_is_retried_and_a_redirect_is_followed(server, tmp_path, faults):
    server.faults = list(faults)
    prepare_data("tinystories", data_dir=tmp_path, mirror=server.url)
    assert visible(tmp_path / "tinystories") == STORIES


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(404, "404"), (503, "503"), ("cut", "Incomplete"), ("page", "a web page"), ("empty", "empty")],
)
def test_a_failed_download_leaves_no_file_and_can_be_repeated(server, tmp_path, fault, cause):
    server.faults = [fault] * (1 + download._RETRIES)
    message = rf"train\.txt could not be downloaded .*{cause}.*save it as .*TinyStories-train\.txt"
    with pytest.raises(InputError, match=message):
        prepare_data("tinystories", data_dir=tmp_path, mirror=server.url)
    assert not visible(tmp_path / "tinystories")
    prepare_data("tinystories", data_dir=tmp_path, mirror=server.url)
    assert visible(tmp_path / "tinystories") == STORIES


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("omniglot", "images_background.zip"),
        ("fc100", "cifar-100-binary.tar.gz"),
        ("mnist", min(x for x in MNIST if "train" in x)),
    ],
)
def test_a_damaged_download_is_not_kept(server, tmp_path, name, file):
    server.files[file] = b"PK, and then nothing of use"
    with pytest.raises(InputError, match=f"{file} could not be downloaded .*SHA256 .* not match"):
        prepare_data(name, data_dir=tmp_path, mirror=server.url)
    assert not any(x.stat().st_size for x in tmp_path.glob("*/*"))


def test_a_set_that_cannot_be_downloaded_says_what_goes_where(tmp_path):
    with pytest.raises(InputError, match=r"miniimagenet/mini-imagenet\.zip does not .*train\.csv"):
        prepare_data("miniimagenet", data_dir=tmp_path)
    with pytest.raises(InputError, match="Did you mean 'omniglot'"):
        prepare_data("omniglott", data_dir=tmp_path)
