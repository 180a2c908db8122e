"""Latent video diffusion with a global code (GLOBER, Sun et al. 2023). It needs the `video` extra."""

from typing import TYPE_CHECKING

from toolkit.common.lazy_names import lazy_names

if TYPE_CHECKING:
    from toolkit.video.augmentation import augment
    from toolkit.video.building import make_decoder, make_generator, measure_codes
    from toolkit.video.conditions import Conditions
    from toolkit.video.data.cache import fingerprint, weights_fingerprint
    from toolkit.video.data.clips import ClipData, ClipSamples, load_clips, numbered_noise
    from toolkit.video.data.clips import ClipSamples as Samples  # its name in the first release
    from toolkit.video.evaluation import (
        decoder_losses,
        decoder_scores,
        gather_columns,
        generation_scores,
        generator_loss,
        preview_reconstructions,
        reconstruction_scores,
    )
    from toolkit.video.exporting import export_autoencoder
    from toolkit.video.generation import Prompter, draw_clips, example_prompts, save_generations, save_reconstructions
    from toolkit.video.measures import psnr
    from toolkit.video.models.blocks import enable_checkpointing, norm_groups
    from toolkit.video.models.codec import load_codec
    from toolkit.video.models.decoder import DecoderSpec, VideoDecoder, read_decoder, read_trained
    from toolkit.video.models.denoiser import lock_unet, make_unet
    from toolkit.video.models.discriminator import PairDiscriminator
    from toolkit.video.models.generator import GeneratorSpec, VideoGenerator
    from toolkit.video.models.published import check_prediction, diffusers_class, own_config
    from toolkit.video.optimizer import lr_factor, make_optimizer
    from toolkit.video.predictor import Predictor
    from toolkit.video.settings import (
        AugmentSettings,
        ClipSettings,
        CodeSampling,
        ConditionSettings,
        ControlSettings,
        DataSettings,
        DiffusionSettings,
        EncoderSettings,
        FrameSampling,
        ModelName,
        MonitorSettings,
        OptimizerSettings,
        OutputSettings,
        TransformerSettings,
        UNetSettings,
        Widths,
    )
    from toolkit.video.writing import ClipFolder, save_scores, save_sheet, scores_file
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = [
    "AugmentSettings",
    "ClipData",
    "ClipFolder",
    "ClipSamples",
    "ClipSettings",
    "CodeSampling",
    "ConditionSettings",
    "Conditions",
    "ControlSettings",
    "DataSettings",
    "DecoderSpec",
    "DiffusionSettings",
    "EncoderSettings",
    "FrameSampling",
    "GeneratorSpec",
    "ModelName",
    "MonitorSettings",
    "OptimizerSettings",
    "OutputSettings",
    "PairDiscriminator",
    "Predictor",
    "Prompter",
    "Samples",
    "TransformerSettings",
    "UNetSettings",
    "VideoDecoder",
    "VideoGenerator",
    "Widths",
    "augment",
    "check_prediction",
    "decoder_losses",
    "decoder_scores",
    "diffusers_class",
    "draw_clips",
    "enable_checkpointing",
    "example_prompts",
    "export_autoencoder",
    "fingerprint",
    "gather_columns",
    "generation_scores",
    "generator_loss",
    "load_clips",
    "load_codec",
    "lock_unet",
    "lr_factor",
    "make_decoder",
    "make_generator",
    "make_optimizer",
    "make_unet",
    "measure_codes",
    "norm_groups",
    "numbered_noise",
    "own_config",
    "preview_reconstructions",
    "psnr",
    "read_decoder",
    "read_trained",
    "reconstruction_scores",
    "save_generations",
    "save_reconstructions",
    "save_scores",
    "save_sheet",
    "scores_file",
    "weights_fingerprint",
]
