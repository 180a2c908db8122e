from .augmentation import augment as augment, input_size_at as input_size_at
from .augmentation_defaults import suit_augmentation as suit_augmentation
from .data.balance import balance_weights as balance_weights, describe_balance as describe_balance
from .data.labelled import (
    LabelledImages as LabelledImages,
    data_files as data_files,
    load_data as load_data,
    load_split as load_split,
)
from .data.labels.classes import Classes as Classes
from .data.samples import TrainingSamples as TrainingSamples
from .data.settings import DataSettings as DataSettings, InstrumentDataSettings as InstrumentDataSettings
from .earlier_weights import keep_window as keep_window, match_classes as match_classes
from .evaluation import save_overlays as save_overlays, save_scores as save_scores, score_split as score_split
from .inference import Segmenter as Segmenter
from .inspection import save_samples as save_samples
from .losses import (
    Target as Target,
    binary_cross_entropy as binary_cross_entropy,
    class_weights as class_weights,
    cross_entropy as cross_entropy,
    laid_out_for_losses as laid_out_for_losses,
    pixel_totals as pixel_totals,
    soft_dice as soft_dice,
)
from .metrics import Scores as Scores
from .models.backbone import Backbone as Backbone
from .models.cost import describe_model as describe_model
from .models.layers import logits_of as logits_of, strided as strided
from .models.smp import SmpNetwork as SmpNetwork
from .models.u2net import U2Net as U2Net
from .models.upernet import UPerNet as UPerNet
from .onnx_export import export_onnx as export_onnx
from .optimizer import Schedule as Schedule, make_optimizer as make_optimizer
from .prediction import (
    find_images as find_images,
    find_previews as find_previews,
    save_predictions as save_predictions,
    save_previews as save_previews,
)
from .predictor import Predictor as Predictor
from .settings import (
    AugmentSettings as AugmentSettings,
    OptimizerSettings as OptimizerSettings,
    PredictSettings as PredictSettings,
)
