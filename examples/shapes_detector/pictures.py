"""Pictures of discs, squares and triangles on noise, with their boxes."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ["background", "disc", "square", "triangle"]
SIDE = 96


def draw(rng):
    """A picture, and rows of (class, left, top, right, bottom)."""
    noise = rng.integers(30, 110, (SIDE // 8, SIDE // 8, 3), np.uint8)
    picture, rows = Image.fromarray(noise).resize((SIDE, SIDE)), []
    pen = ImageDraw.Draw(picture)
    for _ in range(rng.integers(1, 5)):
        side, label = int(rng.integers(18, 44)), int(rng.integers(1, len(CLASSES)))
        left, top = rng.integers(SIDE - side, size=2).tolist()
        right, bottom = left + side, top + side
        if any(left < c and a < right and top < d and b < bottom for _, a, b, c, d in rows):
            continue
        color = tuple(rng.integers(130, 256, 3).tolist())
        if CLASSES[label] == "triangle":
            pen.polygon([left, bottom, right, bottom, left + side / 2, top], color)
        else:
            (pen.ellipse if CLASSES[label] == "disc" else pen.rectangle)(
                [left, top, right, bottom], color
            )
        rows.append((label, left, top, right, bottom))
    return picture, rows


def write_set(name, count, rng):
    """Write so many pictures and their annotations, and a list of them in `<name>.txt`."""
    Path(name).mkdir()
    stems = [f"{name}/{number}" for number in range(count)]
    for stem in stems:
        picture, rows = draw(rng)
        picture.save(f"{stem}.png")
        np.savetxt(f"{stem}.txt", rows, "%d")
    Path(f"{name}.txt").write_text("".join(f"{stem}.png {stem}.txt\n" for stem in stems))


def classified(count, rng):
    """Cut-out objects in Caffe's layout, and their classes."""
    crops, labels = [], []
    while len(crops) < count:
        picture, rows = draw(rng)
        for label, *box in rows:
            crop = picture.crop(np.add(box, [-4, -4, 4, 4]).tolist()).resize((32, 32))
            crops.append(np.asarray(crop)[..., ::-1].transpose(2, 0, 1))
            labels.append(label)
    return np.array(crops[:count], np.float32), np.array(labels[:count], np.float32)
