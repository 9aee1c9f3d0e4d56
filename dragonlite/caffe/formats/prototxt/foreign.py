"""Layer types and fields that we lack, and the forks of Caffe that they come from."""

from __future__ import annotations

from typing import NamedTuple

OWN_LAYER = "caffe.register_layer adds a layer type from a few lines of operators"


class Fork(NamedTuple):
    name: str
    #: Names with spaces between. A field is `Message.field`, less the message's "Parameter".
    layers: str
    fields: str = ""
    #: The remedy, where the usual ones do not apply.
    advice: str | None = None


SSD_TRAINING = Fork(
    "SSD's fork (weiliu89/caffe)",
    "AnnotatedData MultiBoxLoss DetectionEvaluate",
    "Layer.annotated_data_param Layer.multibox_loss_param Layer.detection_evaluate_param "
    "Transformation.resize_param Transformation.emit_constraint Transformation.distort_param "
    "Transformation.expand_param Transformation.noise_param Transformation.crop_h "
    "Transformation.crop_w Solver.eval_type Solver.ap_version Solver.show_per_class_result "
    "Solver.plateau_winsize",
    "SSD's training and scoring layers, and its model_libs, are out of scope; "
    "its deploy.prototxt runs, with the same weights",
)

_FORKS = (
    SSD_TRAINING,
    Fork("SSD's fork (weiliu89/caffe)", "VideoData", "Layer.video_data_param"),
    Fork(
        "Dragon (seetaresearch/dragon)",
        "MPIBroadcast MPIGather",
        "Layer.mpi_param NetStateRule.mpi_rank",
        "every process runs the whole net here: remove what splits it among MPI ranks",
    ),
    Fork("Dragon (seetaresearch/dragon)", "", "Solver.stage_lr Solver.stage_iter Tile.multiples"),
    Fork(
        "SegNet's fork (alexgkendall/caffe-segnet)",
        "DenseImageData",
        "Layer.dense_image_data_param Loss.weight_by_label_freqs Loss.class_weighting",
    ),
    Fork(
        "DeepLab's or PSPNet's fork (hszhao/PSPNet)",
        "ImageSegData SegAccuracy MatRead MatWrite DenseCRF",
        "Layer.seg_accuracy_param Layer.mat_read_param Layer.mat_write_param "
        "Layer.dense_crf_param Convolution.hole ImageData.label_type ImageData.ignore_label "
        "Transformation.scale_factors",
    ),
    Fork(
        "R-FCN's fork (daijifeng001/caffe-rfcn)",
        "BoxAnnotatorOHEM SmoothL1LossOHEM SoftmaxWithLossOHEM",
        "Layer.box_annotator_ohem_param Loss.pre_fixed_normalizer",
    ),
    Fork(
        "NVIDIA's fork (NVIDIA/caffe)",
        "DetectNetTransformation L1Loss TRT",
        "Layer.detectnet_groundtruth_param Layer.detectnet_augmentation_param Layer.trt_param "
        "Dropout.random_seed Data.shuffle Solver.rampup_interval Solver.rampup_lr Solver.min_lr "
        "Solver.larc Solver.larc_eta",
    ),
    Fork(
        "C3D's fork (facebookarchive/C3D)",
        "CONVOLUTION3D POOLING3D VIDEO_DATA Convolution3D Pooling3D",
        "Convolution.kernel_depth Convolution.temporal_pad Convolution.temporal_stride "
        "Pooling.kernel_depth Pooling.temporal_stride ImageData.new_length ImageData.use_image "
        "ImageData.show_data Layer.convolution3d_param Layer.pooling3d_param",
        "Convolution and Pooling take 3-d inputs here: rewrite the layer with them",
    ),
    Fork(
        "MobileNet-YOLO's fork (eric612/MobileNet-YOLO)",
        "Yolov3 Yolov3DetectionOutput YoloDetectionOutput RegionLoss Reorg",
        "Layer.yolov3_param Layer.yolov3_detection_output_param Layer.region_loss_param "
        "Layer.yolo_detection_output_param Layer.reorg_param",
    ),
    Fork("the center loss fork (ydwen/caffe-face)", "CenterLoss", "Layer.center_loss_param"),
    Fork(
        "SphereFace's fork (wy1iu/sphereface)",
        "MarginInnerProduct",
        "Layer.margin_inner_product_param",
    ),
    Fork(
        "CTPN's fork (tianzhi0549/CTPN)",
        "Lstm Reverse Transpose",
        "Layer.lstm_param Layer.reverse_param Layer.transpose_param",
    ),
    Fork("OpenPose's training fork", "CPMData OPData", "Layer.cpm_transform_param"),
    Fork("Intel's fork (intel/caffe)", "", "Pooling.avg_include_pad"),
    Fork(
        "OpenCV's importer",
        "",
        "DetectionOutput.normalized_bbox PriorBox.width PriorBox.height PriorBox.offset_h "
        "PriorBox.offset_w",
    ),
)


def fork_of_layer(name: str) -> Fork | None:
    return next((fork for fork in _FORKS if name in fork.layers.split()), None)


def fork_of_field(message: str, name: str) -> Fork | None:
    """The fork that adds the field `name` to the message type `message`, if one is known."""
    wanted = f"{message.removeprefix('V1').removesuffix('Parameter')}.{name}"
    return next((fork for fork in _FORKS if wanted in fork.fields.split()), None)
