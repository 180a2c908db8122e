"""Monocular depth and normal networks from transformers."""

import inspect
import os
import re
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
import numpy as np
import torch
from huggingface_hub import constants, errors, utils
from PIL import Image

from toolkit.common.errors import InputError, import_extra


class Network:
    """Predicts a (H, W) depth or disparity map, or (H, W, 3) normals in axes of its own choosing."""

    def __init__(self, task: Literal["depth", "normal"], name: str, device: torch.device) -> None:
        source = os.path.expanduser(name)  # noqa: PTH111 (Path would tidy a name that is no path)

        def failure(cause: str, advice: str) -> InputError:
            other = "the depth comes from a sensor or from stereo" if task == "depth" else "they come from the depth"
            return InputError(
                f"Cannot load prepare.{task}_model={name}: {cause}.\n{advice}\n"
                f"prepare.{task}_model=null predicts no {task} priors, and then {other}."
            )

        # By the folder, as transformers asks the hub for an adapter even with local_files_only.
        if (not_found := _why_not_found(source, task)) and not (source := _downloaded_folder(source)):
            raise failure(*not_found)
        transformers = import_extra("transformers", "capture")
        import_extra("torchvision", "capture")
        self._task, self._device = task, device
        loader = getattr(transformers, f"AutoModelFor{task.title()}Estimation", None)
        if loader is None:
            raise InputError(f"transformers {transformers.__version__} has no {task} models. Upgrade it.")
        try:
            self._processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
            model, report = loader.from_pretrained(source, trust_remote_code=False, output_loading_info=True)
        except Exception as error:  # the hub's client, the config and the weights' readers share no base class
            raise failure(*not_found or (_first_sentence(error), f"Name a transformers {task} model.")) from None
        if len(report["missing_keys"]) > 0.05 * len(model.state_dict()):
            raise InputError(f"prepare.{task}_model={name} lacks weights for {task} estimation. Name another model.")
        self._model = model.float().to(device).eval()

    @property
    def needs_prompt(self) -> bool:
        """Whether it refines a sensor's depth."""
        return "prompt_depth" in inspect.signature(self._model.forward).parameters

    @property
    def gives_disparity(self) -> bool:
        """By its config, for a scene whose points cannot tell."""
        config = self._model.config
        if self.needs_prompt:
            return False
        if hasattr(config, "depth_estimation_type"):
            return config.depth_estimation_type == "relative"
        backbone = getattr(getattr(config, "backbone_config", None), "model_type", None)
        return config.model_type == "dpt" and backbone != "dinov2"  # MiDaS's models; DINOv2's heads predict metres

    @torch.no_grad()
    def __call__(self, rgb: np.ndarray, size: tuple[int, int], prompt: np.ndarray | None = None) -> np.ndarray:
        image, options = Image.fromarray(rgb), {}
        multiple = getattr(self._processor, "do_pad", False) and getattr(self._processor, "size_divisor", None)
        if multiple and not self._processor.do_resize:  # it would pad, and leave the padding in its result
            image = image.resize([max(round(side / multiple), 1) * multiple for side in size[::-1]])
        if prompt is not None:
            options = {"prompt_depth": prompt, "prompt_scale_to_meter": 1.0}
        inputs = self._processor(images=image, return_tensors="pt", **options).to(self._device)
        finish = getattr(self._processor, f"post_process_{self._task}_estimation")
        sizes: dict[str, Any] = {"target_sizes": [size]}
        if "source_sizes" in inspect.signature(finish).parameters:  # to cut away the padding
            sizes["source_sizes"] = [rgb.shape[:2]]
        result = finish(self._model(**inputs), **sizes)[0]
        values = result["predicted_depth"] if self._task == "depth" else result["normals"].permute(1, 2, 0)
        return values.float().cpu().numpy()


def _downloaded_folder(name: str) -> str:
    """In the hub's cache, or empty."""
    try:
        return str(Path(huggingface_hub.hf_hub_download(name, "config.json", local_files_only=True)).parent)
    except (OSError, errors.HFValidationError):
        return ""


def _why_not_found(name: str, task: str) -> tuple[str, str] | None:
    """The cause and the way out. transformers words most of these alike, and only after minutes of retries."""
    if os.path.isdir(name):  # noqa: PTH112 (Path raises for a name that is too long)
        for file in ("config.json", "preprocessor_config.json"):
            if not Path(name, file).is_file():
                return f"the folder has no {file}", "Name a folder that holds a whole transformers model."
        return None
    hub = constants.ENDPOINT
    elsewhere = (
        f"run `hf download {name} --local-dir MODEL` elsewhere, copy that folder and set prepare.{task}_model to it."
    )
    try:
        utils.validate_repo_id(name)
        seconds = min(constants.HF_HUB_ETAG_TIMEOUT, 30)
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=seconds)
    except errors.HFValidationError:
        return "there is no such folder", "Check the path. On the hub, a model is named OWNER/NAME."
    except errors.OfflineModeIsEnabled:
        return "it is not downloaded, and HF_HUB_OFFLINE is set", f"Unset that, or {elsewhere}"
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 404):  # the hub does not tell a private model from an absent one
            return (
                f"{hub} has no such model, or it is private (HTTP {status})",
                "Check the name, or run `hf auth login`.",
            )
        if status == 403:
            advice = f"If the model is gated, accept its terms and run `hf auth login`. Behind a firewall, {elsewhere}"
            return f"{hub} refuses the download (HTTP 403)", advice
        return f"{hub} answers with HTTP {status}", f"Try again later, or {elsewhere}"
    except Exception as error:  # of whichever HTTP library the hub's client uses
        return f"{hub} cannot be reached ({_first_sentence(error)})", f"Check the network and any proxy, or {elsewhere}"
    return None


def _first_sentence(error: BaseException) -> str:
    """Of the error that began it, such as a full disk."""
    while error.__cause__:
        error = error.__cause__
    return re.split(r"\.(?: |$)", " ".join(str(error).split()))[0] or type(error).__name__
