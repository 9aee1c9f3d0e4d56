"""OpenCV's reading of Caffe's nets, which `dragonlite.dnn` follows."""
