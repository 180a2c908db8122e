"""Self-supervised pre-training and the use of what it learns: images, encoders, decoders, optimizers and measures."""

from toolkit.pretraining.building import make_encoder, open_source, trained_encoder
from toolkit.pretraining.classification import ClassScores, save_predictions
from toolkit.pretraining.curriculum import Curriculum
from toolkit.pretraining.data import ImageData, Samples, load_data
from toolkit.pretraining.decoders import Decoder, make_decoder
from toolkit.pretraining.encoder import Encoder, synchronize_batch_norms
from toolkit.pretraining.features import evaluating, extract
from toolkit.pretraining.monitor import Monitor
from toolkit.pretraining.optimizer import lr_factor, make_optimizer, peak_lr
from toolkit.pretraining.patches import patchify, share_of, split_by_draws, unpatchify
from toolkit.pretraining.products import embed_images, export_encoder, images_to_use
from toolkit.pretraining.restoration import Restoration, held_out_loss, restoration_loss
from toolkit.pretraining.settings import (
    CurriculumSettings,
    DataSettings,
    DecoderSettings,
    EncoderSettings,
    MonitorSettings,
    OptimizerSettings,
)
from toolkit.pretraining.tiles import shuffle_tiles

__all__ = [
    "ClassScores",
    "Curriculum",
    "CurriculumSettings",
    "DataSettings",
    "Decoder",
    "DecoderSettings",
    "Encoder",
    "EncoderSettings",
    "ImageData",
    "Monitor",
    "MonitorSettings",
    "OptimizerSettings",
    "Restoration",
    "Samples",
    "embed_images",
    "evaluating",
    "export_encoder",
    "extract",
    "held_out_loss",
    "images_to_use",
    "load_data",
    "lr_factor",
    "make_decoder",
    "make_encoder",
    "make_optimizer",
    "open_source",
    "patchify",
    "peak_lr",
    "restoration_loss",
    "save_predictions",
    "share_of",
    "shuffle_tiles",
    "split_by_draws",
    "synchronize_batch_norms",
    "trained_encoder",
    "unpatchify",
]
