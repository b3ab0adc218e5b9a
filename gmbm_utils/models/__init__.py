"""Networks, the embeddings of pretrained ones, and the way from a dataset to a batch."""

from gmbm_utils.models.backbones import Backbone, Preprocessing, register_backbone
from gmbm_utils.models.classifier import (
    BiasEncoders,
    Classifier,
    Readout,
    backbone,
    feature_width,
    frozen_trunk,
    normalise,
    pixel_statistics,
)
from gmbm_utils.models.cnn import WIDTH
from gmbm_utils.models.resnet import TRUNK_VERSION
from gmbm_utils.models.weights import weights_file

__all__ = [
    "TRUNK_VERSION", "WIDTH", "Backbone", "BiasEncoders", "Classifier", "Preprocessing", "Readout",
    "backbone", "feature_width", "frozen_trunk", "normalise", "pixel_statistics",
    "register_backbone", "weights_file",
]  # fmt: skip
