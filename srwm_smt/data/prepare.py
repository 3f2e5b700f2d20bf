"""Downloads and checks a data set, for `srwm-smt data`."""

from pathlib import Path

from srwm_smt.data import folders, image_sets, published, tables, text_files, tfds
from srwm_smt.data.download import download
from srwm_smt.errors import unknown_name
from srwm_smt.storage import PathLike

_DECODED_AS = (32, 3)  # The size and channels that the `:cpu` variants read.


def prepare_data(name: str, *, data_dir: PathLike | None = None, mirror: str = "") -> Path:
    """Downloads a data set's missing files, reads them all, and prints a summary.

    This is what `srwm-smt data NAME` does.

    Args:
        name: "omniglot", "miniimagenet", "fc100", "mnist", "sketchy", "tinystories",
            "shakespeare", "etth1", or "tfds:NAME" for a set of tensorflow-datasets.
        data_dir: where data sets are; by default `SRWM_SMT_DATA_DIR`, else the cache folder.
        mirror: a URL that serves the publisher's files under the same names.

    Returns:
        The folder that holds the set's files.

    Raises:
        InputError: If a file is damaged, or is missing and cannot be downloaded.
    """
    data_dir = folders.data_dir(data_dir)
    if name.startswith(tfds.PREFIX):
        folder = tfds.home(data_dir)
        tfds.prepare(name, folder)
        images, texts = (tfds.feature_names(name, folder, kind) for kind in ("Image", "Text"))
        if texts and not images:
            print(f"{name}: text under {', '.join(texts)}, in {folder}")
        else:
            print(_decode(name, tfds.reader(name, folder)))
        return folder
    if name not in published.PUBLICATIONS:
        raise unknown_name("data set", name, [*published.PUBLICATIONS, f"{tfds.PREFIX}NAME"])
    publication = published.PUBLICATIONS[name]
    folder, url = data_dir / publication.folder, mirror or publication.url
    for file in publication.files:
        if url and not published.find(folder, file):
            download(url, file, folder)
    paths = published.locate(name, data_dir)
    if name in published.IMAGE_SETS:
        print(_decode(name, published.reader(name, data_dir)))
    elif name == "etth1":
        with tables.opened(paths[0]) as table:
            print(f"{name}: {table.one('SELECT count(*) FROM source')[0]:,} rows, in {folder}")
    else:
        print(f"{name}: {sum(len(text_files.read_tokens(x)) for x in paths):,} tokens, in {folder}")
    return folder


def _decode(name: str, reader: image_sets.Reader) -> str:
    pixels, classes = image_sets.decode(reader, *_DECODED_AS)
    reader.split(list(classes))
    return (
        f"{name}: {len(pixels):,} images of {len(classes):,} classes, in {reader.sources[0].parent}"
    )
