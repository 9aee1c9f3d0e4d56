"""The forks that we know. Where nothing tells two apart, the earlier one is taken."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable

from dragonlite.caffe.formats.dialects import signs
from dragonlite.caffe.formats.dialects.fork import Fork, field_name
from dragonlite.errors import ArgumentError

OWN_LAYER = "caffe.register_layer adds a layer type from a few lines of operators"
ENTRY_POINT = "dragonlite.forks"
PACKAGE = "dragonlite.caffe.forks."

BVLC = Fork(
    "bvlc",
    "BVLC/caffe",
    "dragonlite.caffe.catalog",
    layers="AbsVal Accuracy ArgMax BNLL BatchNorm BatchReindex Bias Clip Concat ContrastiveLoss "
    "Convolution Crop Data Deconvolution Dropout DummyData ELU Eltwise Embed EuclideanLoss Exp "
    "Filter Flatten HDF5Data HDF5Output HingeLoss Im2col ImageData InfogainLoss InnerProduct Input "
    "LRN LSTM LSTMUnit Log MVN MemoryData MultinomialLogisticLoss PReLU Parameter Pooling Power "
    "Python RNN ReLU Reduction Reshape SPP Scale Sigmoid SigmoidCrossEntropyLoss Silence Slice "
    "Softmax SoftmaxWithLoss Split Swish TanH Threshold Tile WindowData",
)
OPENCV = Fork(
    "opencv",
    "opencv/opencv",
    bases=("ssd", "pvanet", "deeplab"),
    lacks="DetectionOutput.normalized_bbox PriorBox.offset_h PriorBox.offset_w",
    advice="dragonlite.dnn reads a net as OpenCV does",
)


def _in(message: str, names: str) -> str:
    """The fields `names` of `message`, spelt as `Fork.fields` needs."""
    return "".join(f" {message}.{name} " for name in names.split())


_CLASSIFIERS = (
    Fork(
        "mobilenet",
        "yonghenglh6/DepthwiseConvolution, chuanqi305/ssd",
        PACKAGE + "mobile",
        layers="ConvolutionDepthwise DepthwiseConvolution ReLU6",
    ),
    Fork("shufflenet", "farmingyard/ShuffleNet", PACKAGE + "mobile", layers="ShuffleChannel"),
    Fork("senet", "hujie-frank/SENet", PACKAGE + "mobile", layers="Axpy"),
    Fork("waifu2x", "lltcggie/caffe", PACKAGE + "mobile", layers="CropCenter"),
    Fork(
        "selu", "HolmesShuan's self-normalising nets", PACKAGE + "selu", layers="SeLu SeLuDropout"
    ),
    Fork(
        "dragon",
        "seetaresearch/dragon",
        PACKAGE + "dragon",
        ("faster-rcnn",),
        layers="Add BilinearResize BN Cast DropBlock ExpandDims GN GroupNorm L2Loss NNResize "
        "ROIAlign SELU SigmoidWithFocalLoss SoftmaxWithFocalLoss StopGradient",
        extends="Normalize Proposal",
        fields="Layer.normalize_param"
        + _in("DragonNormalize", "across_spatial scale_filler channel_shared eps")
        + _in("Proposal", "stride pre_nms_top_n post_nms_top_n"),
        signs={"BN": signs.dragon_bn},
        lacks="MPIBroadcast MPIGather Layer.mpi_param NetStateRule.mpi_rank Solver.stage_lr "
        "Solver.stage_iter Tile.multiples",
    ),
)

_FACES = (
    Fork(
        "happynear",
        "happynear/caffe-windows",
        PACKAGE + "happynear",
        layers="ChannelScale Flip InnerDistance Insanity LabelSpecificAdd Normalize",
        extends="InnerProduct",
        fields="Layer.normalize_param InnerProduct.normalize Filler.alpha"
        + _in("DragonNormalize", "normalize_type fix_gradient bp_norm"),
        signs={"Normalize": signs.tops(2), "InnerProduct": signs.bottoms(2, 3)},
        lacks="GlobalLSEMargin MultiLabelImageData",
    ),
    Fork("sphereface", "wy1iu/sphereface", PACKAGE + "faces", layers="MarginInnerProduct"),
    Fork("center-loss", "ydwen/caffe-face", PACKAGE + "faces", layers="CenterLoss"),
)

_SINGLE_SHOT = (
    Fork(
        "ssd",
        "weiliu89/caffe",
        PACKAGE + "ssd",
        layers="AnnotatedData DetectionEvaluate DetectionOutput MultiBoxLoss Normalize Permute "
        "PriorBox",
        fields="Layer.norm_param",
        lacks="VideoData.video_type VideoData.video_file VideoData.device_id",
        amend="amend",
    ),
    Fork(
        "refinedet",
        "sfzhang15/RefineDet",
        PACKAGE + "refinedet",
        ("ssd",),
        extends="DetectionOutput MultiBoxLoss",
        fields="DetectionOutput.objectness_score MultiBoxLoss.objectness_score",
        signs={"DetectionOutput": signs.bottoms(5), "MultiBoxLoss": signs.bottoms(5, 6)},
    ),
    Fork(
        "faceboxes",
        "sfzhang15/FaceBoxes",
        PACKAGE + "faceboxes",
        ("ssd",),
        layers="AnnotatedData PriorBox",
        signs={"PriorBox": signs.faceboxes_priors},
    ),
    Fork(
        "textboxes",
        "MhLiao/TextBoxes",
        PACKAGE + "textboxes",
        ("ssd",),
        layers="PriorBox",
        signs={"PriorBox": signs.textboxes_priors},
    ),
    Fork(
        "textboxes++",
        "MhLiao/TextBoxes_plusplus",
        PACKAGE + "textboxes_plus",
        ("ssd",),
        layers="DetectionOutput PriorBox",
        fields="DetectionOutput.use_polygon PriorBox.denser_prior_boxes",
        lacks="DetectionEvaluate.use_polygon MultiBoxLoss.use_polygon",
    ),
    Fork(
        "toolbox",
        "opencv/training_toolbox_caffe",
        PACKAGE + "toolbox",
        ("ssd",),
        layers="CTCGreedyDecoder CTCLoss DetectionOutputExtended GRN PriorBoxClustered ScaleFilter",
        extends="DetectionOutput Parameter PriorBox",
        fields="Parameter.filler PriorBox.width PriorBox.height"
        + _in("DetectionOutput", "input_width input_height normalized"),
        signs={"CTCGreedyDecoder": signs.marks_sequences},
        lacks="AnchorEmbeddingExtractor"
        + _in("Loss", "adaptive_weighting gamma max_entropy_weight max_weight min_weight scale"),
    ),
    Fork(
        "yolo",
        "the ports of Darknet",
        PACKAGE + "yolo",
        layers="Reorg Upsample",
        signs={"Upsample": signs.bottoms(1)},
    ),
    Fork(
        "yolov2",
        "gklz1982/caffe-yolov2",
        PACKAGE + "yolov2",
        ("yolo",),
        layers="BoxData DetectionEvaluate DetectionOutput EvalDetection RegionLoss",
        fields=_in("DetectionOutput", "side num_box coords biases label_map_file") + "Data.side",
        signs={"DetectionOutput": signs.bottoms(1)},
    ),
    Fork(
        "yolov3",
        "ChenYingpeng/caffe-yolov3",
        PACKAGE + "yolov3",
        ("yolo",),
        layers="Mish",
        extends="Pooling",
        signs={"Pooling": signs.darknet_pooling},
    ),
    Fork(
        "mobilenet-yolo",
        "eric612/MobileNet-YOLO",
        PACKAGE + "mobilenet_yolo",
        ("ssd", "yolo"),
        layers="RegionLoss SegmentationEvaluate YoloDetectionOutput YoloSeg Yolov3 "
        "Yolov3DetectionOutput",
        extends="AnnotatedData",
        fields="Transformation.more_resize_param"
        + _in("AnnotatedData", "yolo_data_type yolo_data_jitter train_diffcult single_class")
        + "AnnotatedData.seg_scales",
        signs={"AnnotatedData": signs.tops(3)},
        lacks="AssistedExcitation LaneData",
    ),
)

_TWO_STAGE = (
    Fork(
        "faster-rcnn",
        "rbgirshick/caffe-fast-rcnn",
        PACKAGE + "rcnn",
        layers="ROIPooling SmoothL1Loss",
    ),
    Fork(
        "pvanet",
        "sanghoon/caffe",
        PACKAGE + "rcnn",
        ("faster-rcnn",),
        layers="Proposal",
        fields=_in("Proposal", "feat_stride base_size pre_nms_topn post_nms_topn"),
    ),
    Fork(
        "rfcn",
        "daijifeng001/caffe-rfcn",
        PACKAGE + "rfcn",
        ("faster-rcnn",),
        layers="BoxAnnotatorOHEM PSROIPooling SmoothL1LossOHEM SoftmaxWithLossOHEM",
    ),
    Fork(
        "bottom-up",
        "peteanderson80/bottom-up-attention",
        PACKAGE + "bottom_up",
        ("rfcn",),
        extends="Embed",
        signs={"Embed": signs.embeds_detected_classes},
    ),
    Fork(
        "mnc",
        "daijifeng001/caffe-mnc",
        PACKAGE + "mnc",
        ("faster-rcnn",),
        layers="MaskPooling MaskResize ROIWarping",
        extends="SigmoidCrossEntropyLoss",
        signs={"SigmoidCrossEntropyLoss": signs.bottoms(3)},
    ),
    Fork(
        "cascade-rcnn",
        "zhaoweicai/cascade-rcnn",
        PACKAGE + "cascade",
        ("rfcn",),
        layers="BboxAccuracy BoxGroupOutput DecodeBBox DetectionData DetectionEvaluate "
        "DetectionGroupAccuracy DetectionGroupLoss EvalData FrcnnOutput HardMining ProposalTarget "
        "ROIAlign ScaleRoute",
        extends="ROIPooling SoftmaxWithLoss",
        fields="ROIPooling.pad_ratio",
        signs={"DetectionEvaluate": signs.bottoms(3), "SoftmaxWithLoss": signs.tops(3)},
    ),
)

_PIXELS = (
    Fork(
        "deeplab",
        "DeepLab v2",
        PACKAGE + "deeplab",
        layers="ImageSegData Interp SegAccuracy",
        lacks="DenseCRF MatRead MatWrite Convolution.hole",
    ),
    Fork(
        "pspnet",
        "hszhao/PSPNet",
        PACKAGE + "pspnet",
        ("deeplab",),
        layers="BN",
        fields="Layer.bn_param" + _in("BN", "slope_filler bias_filler momentum eps frozen engine"),
    ),
    Fork(
        "segnet",
        "alexgkendall/caffe-segnet",
        PACKAGE + "segnet",
        layers="BN DenseImageData Upsample",
        extends="SoftmaxWithLoss",
        fields="Layer.bn_param Loss.weight_by_label_freqs Loss.class_weighting"
        + _in("BN", "scale_filler shift_filler bn_mode"),
        signs={"BN": signs.segnet_bn, "Upsample": signs.bottoms(2)},
    ),
    Fork(
        "openvino",
        "openvinotoolkit/openvino",
        PACKAGE + "openvino",
        ("toolbox",),
        extends="Interp",
        signs={"Interp": signs.zooms_whole_sizes},
    ),
    Fork(
        "hed",
        "s9xie/hed",
        PACKAGE + "hed",
        layers="Crop ImageLabelmapData SigmoidCrossEntropyLoss",
        signs={"Crop": signs.crops_by_itself},
        amend="align_crops",
    ),
    Fork(
        "rcf",
        "yun-liu/RCF",
        PACKAGE + "rcf",
        layers="AutoCrop ImageLabelmapData SigmoidCrossEntropyLoss",
        amend="align_crops",
    ),
    Fork(
        "flownet",
        "lmb-freiburg/flownet2",
        PACKAGE + "flownet",
        layers="Accum ChannelNorm Correlation CustomData DataAugmentation Downsample "
        "FlowAugmentation FlowWarp GenerateAugmentationParameters L1Loss LpqLoss Resample",
        extends="Eltwise",
        fields="Layer.l1_loss_param",
        signs={"Eltwise": signs.scales_flows},
        lacks=_in("Augmentation", "fog_amount fog_size motion_blur_angle motion_blur_size"),
    ),
    Fork(
        "liteflownet",
        "twhui/LiteFlowNet",
        PACKAGE + "liteflownet",
        ("flownet",),
        layers="ExpMax Grid NegSquare Warp",
    ),
    Fork(
        "colorization",
        "richzhang/colorization",
        PACKAGE + "colorization",
        layers="ColorConv SoftmaxCrossEntropyLoss",
        lacks="ImageDataModify SplitData",
    ),
)

_SEQUENCES = (
    Fork("ctpn", "tianzhi0549/CTPN", PACKAGE + "ctpn", layers="Lstm Reverse Transpose"),
    Fork(
        "ocr",
        "senlinuc/caffe_ocr",
        PACKAGE + "ocr",
        ("ctpn",),
        layers="CTCGreedyDecoder DenseBlock WarpCTCLoss",
        signs={"CTCGreedyDecoder": signs.bottoms(1)},
    ),
    Fork(
        "crnn",
        "yalecyu/crnn.caffe",
        PACKAGE + "crnn",
        layers="ContinuationIndicator CtcLoss LabelsequenceAccuracy",
    ),
    Fork(
        "video-caffe",
        "chuckcho/video-caffe",
        PACKAGE + "video_caffe",
        layers="NdConvolution NdPooling VideoData",
    ),
    Fork(
        "c3d",
        "facebookarchive/C3D",
        PACKAGE + "c3d",
        layers="Convolution3D Deconvolution3D Pooling3D VideoData",
        fields=_in("VideoData", "sampling_rate use_image use_temporal_jitter")
        + "Layer.image_data_param",
        amend="amend",
        lacks="VIDEO_SEGMENTATION_DATA VIDEO_WITH_VOXEL_TRUTH_DATA VOXEL_SOFTMAX "
        "VOXEL_SOFTMAX_LOSS VideoData.use_multiple_label",
    ),
    Fork(
        "tsn",
        "yjxiong/caffe",
        PACKAGE + "tsn",
        ("pspnet",),
        layers="VideoData",
        fields=_in("VideoData", "num_segments modality name_pattern"),
    ),
)

_VENDORS = (
    Fork(
        "nvidia",
        "NVIDIA/caffe",
        PACKAGE + "nvidia",
        ("ssd",),
        layers="L1Loss",
        extends="BatchNorm",
        fields=_in("BatchNorm", "scale_bias scale_filler bias_filler"),
        lacks="DetectNetTransformation TRT Dropout.random_seed Solver.larc_turbo",
    ),
    Fork(
        "intel",
        "intel/caffe",
        PACKAGE + "intel",
        ("ssd", "yolo", "rfcn"),
        extends="BatchNorm Concat Convolution EvalDetection InnerProduct RegionLoss",
        fields="Layer.quantization_param BatchNorm.stats_batch_size Net.bn_stats_batch_size "
        "Concat.per_fla_fuse",
        signs=dict.fromkeys(("EvalDetection", "RegionLoss"), signs.labelled_with_ssd_rows),
        amend="amend",
        lacks="Pooling.avg_include_pad Transformation.pad",
    ),
    Fork(
        "ti",
        "tidsp/caffe-jacinto",
        PACKAGE + "ti",
        ("nvidia",),
        layers="FixedPoint ImageLabelData",
        extends="Convolution Deconvolution InnerProduct",
        fields="Net.quantize Layer.fixed_point_param",
        lacks=_in("NetQuantization", "power2_scale_weights power2_scale_activations"),
        amend="amend",
    ),
    Fork(
        "xilinx",
        "Xilinx/Vitis-AI",
        lacks="ConvolutionFixed DeephiResize DetectionEvaluateRefine DetectionOutputRefine "
        "FixedNeuron InnerProductFixed MultiBoxLossRefine SegmentPixelIOU",
        advice="run the float net that it was made from; `dragonlite quantize` makes it int8",
    ),
    Fork(
        "ristretto",
        "pmgysel/caffe",
        lacks="ConvolutionRistretto DeconvolutionRistretto FcRistretto LRNRistretto",
        advice="run the float net that it was made from; `dragonlite quantize` makes it int8",
    ),
    Fork("openpose", "CMU-Perceptual-Computing-Lab/openpose_caffe_train", lacks="CPMData OPData"),
    Fork("crf-as-rnn", "torrvision/caffe", lacks="MultiStageMeanfield MULTI_STAGE_MEANFIELD"),
    Fork(
        "person-search",
        "ShuangLI59/caffe",
        lacks="LabeledMatching RandomSamplingSoftmaxLoss UnlabeledMatching",
    ),
)

_GROUPS = _CLASSIFIERS, _SINGLE_SHOT, _FACES, _TWO_STAGE, _PIXELS, _SEQUENCES, _VENDORS
BUILT_IN = {x.name: x for x in (BVLC, *(fork for group in _GROUPS for fork in group), OPENCV)}


@functools.cache
def installed() -> dict[str, Fork]:
    """The forks that other packages add. Looking for them is slow, so few nets do."""
    from importlib.metadata import entry_points

    found: dict[str, Fork] = {}
    for entry in entry_points(group=ENTRY_POINT):
        fork = entry.load()
        if not isinstance(fork, Fork) or fork.name in BUILT_IN:
            message = f"the entry point {entry.value!r} is not a new fork"
            raise ArgumentError(message, fix="make it a caffe.Fork with a name of its own")
        found[fork.name] = fork
    return found


def load_installed(layer_type: str) -> None:
    """Import the other packages' forks that have this type, which registers their blocks."""
    for fork in defining(layer_type, installed().values()):
        importlib.import_module(fork.module)


def named(name: str) -> Fork | None:
    return BUILT_IN.get(name) or installed().get(name)


def lineage(fork: Fork) -> list[Fork]:
    """The fork, and then all that it is based on, nearest first. BVLC's is last."""
    found = [fork]
    for each in found:
        found += [x for name in each.bases if (x := named(name)) and x not in found]
    return found if fork is BVLC else [*found, BVLC]


def owner(layer_type: str, module: str) -> Fork:
    """The built-in fork whose type of this name is registered in `module`."""
    forks = defining(layer_type, BUILT_IN.values())
    return next(fork for fork in forks if f"{module}.".startswith(f"{fork.module}."))


def defining(layer_type: str, forks: Iterable[Fork]) -> list[Fork]:
    """Those of `forks` that have a layer type of this name."""
    return [fork for fork in forks if layer_type in fork.types]


def lacking_layer(name: str) -> Fork | None:
    """The fork with this layer type, if it is one that is not supported."""
    return next((fork for fork in BUILT_IN.values() if name in fork.lacks.split()), None)


def lacking_field(message: str, name: str) -> Fork | None:
    """The fork that adds the unsupported field `name` to the message type `message`."""
    return lacking_layer(field_name(message, name))
