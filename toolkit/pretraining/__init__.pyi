from .augmentation import AugmentSettings as AugmentSettings, RandAugmented as RandAugmented, erase as erase, mix as mix
from .classification import ClassScores as ClassScores, save_predictions as save_predictions
from .data.balance import balance_weights as balance_weights, describe_balance as describe_balance
from .data.samples import (
    ImageData as ImageData,
    ImageSamples as ImageSamples,
    load_data as load_data,
    load_labelled as load_labelled,
)
from .features import evaluating as evaluating, extract as extract
from .flips import suit_views as suit_views
from .inputs import load_training_data as load_training_data
from .models.building import make_encoder as make_encoder, open_source as open_source
from .models.decoders import Decoder as Decoder, make_decoder as make_decoder
from .models.encoder import (
    Encoder as Encoder,
    check_batch_norms as check_batch_norms,
    synchronize_batch_norms as synchronize_batch_norms,
)
from .models.patches import (
    mean_over as mean_over,
    patch_statistics as patch_statistics,
    patchify as patchify,
    share_of as share_of,
    split_by_draws as split_by_draws,
    unpatchify as unpatchify,
)
from .models.sources import Source as Source, magnitude as magnitude
from .monitor import Monitor as Monitor
from .onnx_export import export_onnx as export_onnx
from .optimizer import Schedule as Schedule, make_optimizer as make_optimizer
from .predictor import Embedder as Embedder, Prediction as Prediction, Predictor as Predictor
from .products import embed_images as embed_images, images_to_use as images_to_use, result_path as result_path
from .restoration import Restoration as Restoration, held_out_loss as held_out_loss
from .settings import (
    DataSettings as DataSettings,
    DecoderSettings as DecoderSettings,
    EncoderSettings as EncoderSettings,
    MonitorSettings as MonitorSettings,
    OptimizerSettings as OptimizerSettings,
)
from .timm_export import export_encoder as export_encoder, export_timm as export_timm
