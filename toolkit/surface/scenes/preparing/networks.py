"""Monocular depth and normal networks from transformers."""

import inspect
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from toolkit.common.errors import InputError, import_extra


class Network:
    """Predicts a (H, W) depth or disparity map, or (H, W, 3) normals in axes of its own choosing."""

    def __init__(self, task: Literal["depth", "normal"], name: str, device: torch.device) -> None:
        transformers = import_extra("transformers", "capture")
        import_extra("torchvision", "capture")
        self._task, self._device = task, device
        loader = getattr(transformers, f"AutoModelFor{task.title()}Estimation", None)
        if loader is None:
            raise InputError(f"transformers {transformers.__version__} has no {task} models. Upgrade it.")
        try:
            source = str(Path(name).expanduser()) if name.startswith("~") else name
            self._processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
            model, report = loader.from_pretrained(source, trust_remote_code=False, output_loading_info=True)
        except Exception as error:  # the hub's client, the config and the weights' readers share no base class
            cause = " ".join(str(error).split()).partition(". ")[0]
            raise InputError(
                f"Cannot load prepare.{task}_model={name}: {cause}.\n"
                f"Name a {task} model in a folder or on the Hugging Face hub, which must be reachable, "
                f"or set prepare.{task}_model=null."
            ) from None
        if len(report["missing_keys"]) > 0.05 * len(model.state_dict()):
            raise InputError(f"prepare.{task}_model={name} lacks weights for {task} estimation. Name another model.")
        self._model = model.float().to(device).eval()

    @property
    def gives_disparity(self) -> bool:
        config = self._model.config
        if hasattr(config, "depth_estimation_type"):
            return config.depth_estimation_type == "relative"
        return config.model_type == "dpt"

    @torch.no_grad()
    def __call__(self, rgb: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        inputs = self._processor(images=Image.fromarray(rgb), return_tensors="pt").to(self._device)
        finish = getattr(self._processor, f"post_process_{self._task}_estimation")
        sizes: dict[str, Any] = {"target_sizes": [size]}
        if "source_sizes" in inspect.signature(finish).parameters:  # to cut away the padding
            sizes["source_sizes"] = [rgb.shape[:2]]
        result = finish(self._model(**inputs), **sizes)[0]
        values = result["predicted_depth"] if self._task == "depth" else result["normals"].permute(1, 2, 0)
        return values.float().cpu().numpy()
