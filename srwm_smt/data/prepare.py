"""Gets a data set ready: what `srwm-smt data` does."""

import functools
from pathlib import Path

from srwm_smt.data import archives, folders, image_sets, published, text_files, tfds
from srwm_smt.data.download import download
from srwm_smt.errors import InputError, unknown_name
from srwm_smt.storage import PathLike

_DECODED_AS = (32, 3)  # The size and channels that the `:cpu` variants read.


def prepare_data(name: str, *, data_dir: PathLike | None = None, mirror: str = "") -> Path:
    """Does what `srwm-smt data NAME` does, and returns the folder of that set's files."""
    data_dir = folders.data_dir(data_dir)
    print(prepare(name, data_dir, mirror))
    publication = published.PUBLICATIONS.get(name)
    return data_dir / publication.folder if publication else tfds.home(data_dir)


def prepare(name: str, data_dir: Path, mirror: str = "") -> str:
    """Downloads what is missing, from `mirror` if given, reads it all, and says what is there."""
    if name.startswith(tfds.PREFIX):
        home = tfds.home(data_dir)
        tfds.prepare(name, home)
        if not tfds.has_images(name, home) and (texts := tfds.text_features(name, home)):
            return f"{name}: text under {', '.join(texts)}, in {home}"
        return _decode(name, tfds.reader(name, home))
    if name not in published.PUBLICATIONS:
        raise unknown_name("data set", name, [*published.PUBLICATIONS, f"{tfds.PREFIX}NAME"])
    publication = published.PUBLICATIONS[name]
    folder, url = data_dir / publication.folder, mirror.rstrip("/") or publication.url
    for file in publication.files:
        if url and not published.find(folder, file):
            download(f"{url}/{file}", folder / file, functools.partial(_check_whole, file))
    if name in published.IMAGE_SETS:
        return _decode(name, published.reader(name, data_dir))
    tokens = sum(len(text_files.read_tokens(path)) for path in published.locate(name, data_dir))
    return f"{name}: {tokens:,} tokens, in {folder}"


def _decode(name: str, reader: image_sets.Reader) -> str:
    pixels, classes = image_sets.decode(reader, *_DECODED_AS)
    reader.split(list(classes))
    return (
        f"{name}: {len(pixels):,} images of {len(classes):,} classes, in {reader.sources[0].parent}"
    )


def _check_whole(name: str, path: Path) -> None:
    """Reads a download to its end, so that its checksums are tested."""
    if not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    if name.endswith((".zip", ".tar.gz")):
        with archives.open_files(path) as files:
            for file in files:
                file.read()
    elif name.endswith(".gz"):
        archives.gunzip(path.read_bytes(), path)
