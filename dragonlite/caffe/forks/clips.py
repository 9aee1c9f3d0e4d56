"""The source of the video forks' layers, which read clips from folders of frames."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Sequence

import numpy as np

from dragonlite.caffe.data.entries import Listed
from dragonlite.caffe.data.image_list import read_fields, under, whole_number
from dragonlite.caffe.data.images import read_image
from dragonlite.caffe.data.resize import resize
from dragonlite.caffe.data.samples import Sample, SampleSource, stacked
from dragonlite.caffe.data.source import require_settings
from dragonlite.caffe.data.transform import ImageTransform
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.core.memory import Array
from dragonlite.errors import FormatError
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.proto import Message

BLOCK = "video_data_param"
EXTRACT_FRAMES = "store each video as a folder of JPEG frames, with ffmpeg for instance"


class ClipSource(SampleSource):
    """Reads a list of `folder number label`. All the frames of a clip get the same crop."""

    #: The name of the list's second column, for messages.
    number = "first_frame"
    own_fields = ""

    def __init__(self, ctx: LayerContext, means: Sequence[float]):
        """`means` has the mean value of each plane of a clip, or one for all."""
        require_settings(ctx.proto, BLOCK, "source", "batch_size", "new_length")
        self.settings = p = ctx.proto.video_data_param
        transform = copy.deepcopy(ctx.proto.transform_param)
        transform.mean_value[:] = means
        self.training = ctx.training
        self.transform = ImageTransform(transform, ctx.phase, self.own_fields)
        lines = read_fields(
            p.source,
            "list of clips",
            f"folder {self.number} label",
            str,
            whole_number,
            whole_number,
        )
        super().__init__(ctx.proto, Listed(lines, p.shuffle), p.batch_size, p.rand_skip)

    def frames(self, folder: str, names: Iterable[str], color: bool) -> Array:
        """The image files `names` in `folder`, as (frames, channels, height, width)."""
        p, path = self.settings, under(self.settings.root_folder, folder)
        if os.path.isfile(path):
            raise FormatError(f"{path!r} is a file, and videos are not decoded", fix=EXTRACT_FRAMES)
        images = [read_image(os.path.join(path, name), color) for name in names]
        if p.new_height and p.new_width:
            images = [resize(image, p.new_height, p.new_width) for image in images]
        return stacked(images).astype(np.uint8)

    def volume(self, frames: Array, label: int, rng: np.random.Generator) -> Sample:
        """A sample whose clip is (channels, frames, height, width)."""
        planes = self.transform.drawn(frames.swapaxes(0, 1).reshape(-1, *frames.shape[2:]), rng)
        return planes.reshape(-1, len(frames), *planes.shape[1:]), np.array(label)


def means_of_volume(proto: Message) -> list[float]:
    means = list(proto.transform_param.mean_value)
    return np.repeat(means, proto.video_data_param.new_length).tolist() if means[1:] else means


def assumed_volume(proto: Message, images: tuple[int, ...]) -> list[tuple[int, ...]]:
    clips = (
        (*images[:2], proto.video_data_param.new_length, *images[2:])
        if len(images) == 4
        else images
    )
    return [clips, images[:1]]


def as_volumes(x: Tensor) -> Tensor:
    fix = "give (batch, channels, frames, height, width)"
    require_equal(x.ndim, 5, "its bottom has shape {}", x.shape, fix=fix)
    return x
