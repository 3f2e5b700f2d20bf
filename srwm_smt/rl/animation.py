"""An episode as a GIF: what the agent sees, beside the gates of its writes."""

import base64
import io

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

_SIDE, _MAP_WIDTH, _LABEL_WIDTH, _CAPTION_HEIGHT = 192, 300, 60, 18


def gif_text(
    observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray, gates: np.ndarray | None
) -> str:
    """A GIF in base 64.

    Args:
        observations: pictures [T, H, W, C], or vectors [T, F], which are drawn as stripes.
        actions: [T].
        rewards: [T], for each action.
        gates: [layers, T, heads, gates] from 0 to 1. Each head of each gate is a row of a map.
    """
    width = _SIDE + (0 if gates is None else _LABEL_WIDTH + _MAP_WIDTH)
    background = Image.new("RGB", (width, _SIDE + _CAPTION_HEIGHT), "white")
    if gates is not None:
        _draw_gates(background, gates)
    frames = []
    for t, picture in enumerate(_pictures(observations)):
        earned = rewards[: t + 1].sum()
        frame = background.copy()
        frame.paste(Image.fromarray(picture).resize((_SIDE, _SIDE), Image.Resampling.NEAREST))
        pen = ImageDraw.Draw(frame)
        pen.text((2, _SIDE + 3), f"step {t + 1}   action {actions[t]}   return {earned:g}", "black")
        if gates is not None:
            x = _SIDE + _LABEL_WIDTH + (t + 0.5) * _MAP_WIDTH / len(actions)
            pen.line((x, 0, x, _SIDE - 1), "red")
        frames.append(frame)
    # One palette for all frames keeps the map's colours still, and the file small.
    sheet = np.concatenate([np.asarray(frame) for frame in frames[:: -(-len(frames) // 8)]])
    palette = Image.fromarray(sheet).quantize()
    frames = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
    file = io.BytesIO()
    duration = int(np.clip(4000 / len(frames), 70, 400))
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    return base64.b64encode(file.getvalue()).decode()


def _pictures(observations: np.ndarray) -> np.ndarray:
    if observations.ndim == 2:
        shades = (observations - observations.min()) / (np.ptp(observations) or 1)
        return (255 * shades[:, None]).astype(np.uint8)
    # Other channels than colours are a stack of frames, of which the last is the newest.
    return observations if observations.shape[-1] == 3 else observations[..., -1]


def _draw_gates(canvas: Image.Image, gates: np.ndarray) -> None:
    layers, length, _, count = gates.shape
    rows = gates.transpose(0, 3, 2, 1).reshape(-1, length)
    colours = Image.fromarray(colormaps["viridis"](rows, bytes=True)[..., :3])
    left = _SIDE + _LABEL_WIDTH
    canvas.paste(colours.resize((_MAP_WIDTH, _SIDE), Image.Resampling.NEAREST), (left, 0))
    pen, height = ImageDraw.Draw(canvas), _SIDE / (layers * count)
    for band, (layer, gate) in enumerate(np.ndindex(layers, count)):
        name = ("Wy", "Wq", "Wk", "Wb")[gate] if count == 4 else "gate"
        pen.text((_SIDE + 6, (band + 0.5) * height - 6), f"L{layer + 1} {name}", "black")
        pen.line((left, band * height, left + _MAP_WIDTH, band * height), "white")
    pen.text((left, _SIDE + 3), "A row for each head: purple is 0, yellow is 1", "black")
