"""Python layers for other tests' nets. Use them with the `python_layers` fixture."""

import dragonlite.caffe as caffe
from tests.support.nets import layer


def python(name, bottoms, tops):
    settings = f'python_param {{ module: "{__name__}" layer: "{name}" }}'
    return layer("Python", bottoms, tops, settings)


class Relay(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data

    def backward(self, top, propagate_down, bottom):
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff


class Square(Relay):
    """Its backward pass reads its bottom, so it sees edits."""

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data ** 2 / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * bottom[0].data
