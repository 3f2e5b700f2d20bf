"""`srwm-smt data` against a loopback server."""

import http.server
import threading

import pytest

from srwm_smt import InputError, cli
from srwm_smt.data import download, prepare
from tests.data.test_published import MNIST

STORY = b"Once upon a time.\n<|endoftext|>\n" * 8192
STORIES = {"TinyStories-train.txt": STORY, "TinyStories-valid.txt": b"The end."}


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, after acting out `server.faults`, one for each request."""

    def do_GET(self):
        server = self.server
        fault = server.faults.pop(0) if server.faults else None
        content, tag = server.files[self.path[1:]], f'"{server.version}"'
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(start)
        if fault == "no ranges" or self.headers.get("If-Range", tag) != tag:
            start = 0
        if isinstance(fault, int) or start >= len(content):
            return self.send_error(fault or 416)
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Type", "text/html" if fault == "page" else "text/plain")
        self.send_header("Content-Length", len(content) - start)
        self.send_header("ETag", tag)
        self.end_headers()
        self.wfile.write(content[start : start + 2**16] if fault == "cut" else content[start:])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(download, "_FIRST_WAIT_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.starts, server.version = STORIES | MNIST, [], [], 1
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def visible(folder):
    return {x.name: x.read_bytes() for x in folder.iterdir() if not x.name.startswith(".")}


def test_the_command_downloads_once_and_says_what_is_there(server, tmp_path, capsys):
    for _ in range(2):
        cli.main(
            ["data", "mnist", "tinystories", f"--data_dir={tmp_path}", f"--mirror={server.url}/"]
        )
        printed = capsys.readouterr().out
        assert "mnist: 6 images of 2 classes" in printed
        assert f"tinystories: {18 * 8192 + 9:,} tokens" in printed
    assert (visible(tmp_path / "mnist"), visible(tmp_path / "tinystories")) == (MNIST, STORIES)
    assert len(server.starts) == 6


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        (["cut", 503, "cut"], [0, 1, 1, 2, 0]),
        (["cut", "no ranges"], [0, 1, 0]),
        (["cut", 416], [0, 1, 0, 0]),
        (["cut", 503, 503, 503] * 2, [0, 1, 1, 1, 1, 2, 2, 2, 2, 0]),
    ],
)
def test_a_broken_transfer_goes_on(server, tmp_path, faults, starts):
    server.faults = list(faults)
    prepare.prepare("tinystories", tmp_path, server.url)
    assert visible(tmp_path / "tinystories") == STORIES
    assert server.starts == [blocks * 2**16 for blocks in starts]


@pytest.mark.parametrize("changed", [False, True])
def test_a_later_command_resumes_unless_the_file_has_changed(server, tmp_path, changed):
    server.faults = ["cut", *[503] * 4]
    with pytest.raises(InputError, match=r"HTTP 503.*save it as .*TinyStories-train\.txt"):
        prepare.prepare("tinystories", tmp_path, server.url)
    assert not visible(tmp_path / "tinystories")
    if changed:
        server.files["TinyStories-train.txt"], server.version = STORY.upper(), 2
    prepare.prepare("tinystories", tmp_path, server.url)
    assert server.starts[-2] == 2**16
    assert visible(tmp_path / "tinystories") == {name: server.files[name] for name in STORIES}


@pytest.mark.parametrize(("fault", "cause"), [(404, "404"), ("page", "a web page")])
def test_a_refusal_is_not_tried_again(server, tmp_path, fault, cause):
    server.faults = [fault]
    with pytest.raises(
        InputError, match=f"TinyStories-train.txt could not be downloaded .*{cause}"
    ):
        prepare.prepare("tinystories", tmp_path, server.url)
    assert (len(server.starts), visible(tmp_path / "tinystories")) == (1, {})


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
    with pytest.raises(InputError, match=f"not the data set: {file} cannot be read"):
        prepare.prepare(name, tmp_path, server.url)
    assert not any(x.stat().st_size for x in tmp_path.glob("*/*"))


def test_a_set_that_cannot_be_downloaded_says_what_goes_where(tmp_path):
    with pytest.raises(InputError, match=r"miniimagenet/mini-imagenet\.zip does not .*train\.csv"):
        prepare.prepare("miniimagenet", tmp_path)
    with pytest.raises(InputError, match="Did you mean 'omniglot'"):
        prepare.prepare("omniglott", tmp_path)
