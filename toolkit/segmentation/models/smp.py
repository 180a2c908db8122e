"""The networks of segmentation-models-pytorch, on a timm backbone."""

from typing import Any

import timm
from torch import Tensor, nn

from toolkit.common.errors import InputError, import_extra
from toolkit.images.intensity import Intensity
from toolkit.segmentation.models.backbone import read_backbone_config, stem_options, timm_source
from toolkit.segmentation.models.layers import Standardize
from toolkit.segmentation.models.norms import allow_batch_of_one


class SmpNetwork(nn.Module):
    """Logits for images in [0, 1] whose sides divide by 32.

    `kind` is a name that `smp.create_model` knows. The other arguments are those of a `Backbone`.
    """

    class_layers, mixes_classes = ("network.segmentation_head.0.",), False

    def __init__(
        self,
        kind: str,
        classes: int,
        backbone: str,
        pretrained: bool,
        saved_config: str | None = None,
        intensity: Intensity | None = None,
    ) -> None:
        super().__init__()
        smp = import_extra("segmentation_models_pytorch", "smp")
        config = saved_config or read_backbone_config(backbone)
        with timm_source(backbone, saved_config) as source:
            about: Any = timm.create_model(source).pretrained_cfg
            stem = stem_options(backbone, about, intensity, pretrained)
            channels = stem.pop("in_chans", 3)
            try:
                self.network = smp.create_model(kind, f"tu-{source}", pretrained or None, channels, classes, **stem)
            except Exception as error:  # smp, timm and the hub's client have many kinds, with no common base
                raise InputError(
                    f"model.backbone: {kind} cannot be built on {backbone}: {error}\nIt needs a backbone that halves "
                    "its maps stage by stage, as a ResNet does. model.kind=upernet takes any."
                ) from error
        self.network.encoder.config = config
        self.standardize = Standardize.for_backbone(about, intensity)
        allow_batch_of_one(self)

    @property
    def backbone(self) -> nn.Module:
        return self.network.encoder

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.standardize(images))
