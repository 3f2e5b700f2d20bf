import io
import re
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from srwm_smt.run_folder import RunFolder

ROOT = Path(__file__).parent.parent
PAPERS_NEEDLE = str(ROOT / "experiments/studies/configs/needle.py")
"""Retrieval with the paper's networks and phases, at a small size."""


def golden(name):
    with np.load(ROOT / "tests" / "golden" / f"{name}.npz") as arrays:
        return dict(arrays)


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def logged(folder):
    """A run's metrics, without the rates, which the clock sets."""
    lines = (folder if isinstance(folder, RunFolder) else RunFolder.at(folder)).read_metrics()
    return [{k: x for k, x in line.items() if not k.startswith("speed/")} for line in lines]


def assert_close(actual, expected, tolerance=1e-4):
    """Each leaf's largest error is within `tolerance` of its largest expected value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        assert a.shape == e.shape, path
        bound = tolerance * np.abs(e).max(initial=0) + 1e-30
        np.testing.assert_allclose(a, e, rtol=0, atol=bound, equal_nan=False, err_msg=str(path))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def encoded(pixels, kind="PNG", **options):
    """An array or a Pillow image, as the bytes of a file."""
    file = io.BytesIO()
    picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    picture.save(file, kind, **options)
    return file.getvalue()


def damaged(rng, content):
    """`content` cut short, or with a few bytes changed, most often near its start."""
    if rng.random() < 0.3 or not content:
        return content[: rng.integers(len(content) + 1)]
    altered = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        reach = min(len(content), 128) if rng.random() < 0.5 else len(content)
        altered[rng.integers(reach)] ^= int(rng.choice([1, 2, 4, 16, 128, 255]))
    return bytes(altered)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def pattern(label, instance):
    """[16, 16, 3] uint8: the class's blocks of colour, under the instance's noise."""
    blocks = np.random.default_rng(label).integers(40, 215, (2, 2, 3))
    noise = np.random.default_rng([label, instance]).integers(-30, 30, (16, 16, 3))
    return (blocks.repeat(8, 0).repeat(8, 1) + noise).astype(np.uint8)


def pattern_files(classes, each):
    return {f"c{c}/{i}.png": encoded(pattern(c, i)) for c in range(classes) for i in range(each)}


def own_files(name, folder):
    """The overrides without which a bundled config has no data. They name no download."""
    rng, path = np.random.default_rng(0), folder / "own.npy"
    arrays = {"smt/tokens": rng.integers(99, size=40_000), "smt/vectors": rng.random((40, 65, 3))}
    if name in (arrays := arrays | {"fewshot/features": rng.random((15, 8, 4))}):
        np.save(path, arrays[name])
        return {"data.path" if "fewshot" in name else "task.path": path}
    if name in ("smt/series", "smt/etth1"):
        np.savetxt(folder / "own.csv", rng.random(14_400), header="x", comments="")
        return {"task.path": folder / "own.csv"}
    if name == "smt/sequences":
        return {"task.length": 64, "task.vocabulary": 9, "task.classes": 2}
    return {"vision.features": 384} if name == "fewshot/backbone" else {}


# Overrides under which any bundled SMT config trains in a few seconds.
TINY = {
    "task.length": 8,
    **{f"model.{name}_layers": 1 for name in ("encoder", "decoder", "updater")},
    **{"model.width": 8, "model.heads": 1, "model.head_size": 4, "model.memory_tokens": 2},
    **{f"{phase}.steps": 3 for phase in ("smt", "dmt", "bptt")},
    **{"pretrain.steps": 0, "then_bptt": False, "model.ff_width": 0},
    **{f"{phase}.optimizer": "adamw" for phase in ("smt", "dmt", "bptt")},  # It compiles sooner.
    **{f"{phase}.batch_size": 4 for phase in ("smt", "dmt", "bptt")},
    **{"eval.batch_size": 4, "eval.valid_sequences": 4, "eval.test_sequences": 8},
    "log_every": 1,
}
