"""A frame autoencoder as a folder for diffusers."""

import json
from pathlib import Path
from typing import Any

from toolkit.common.errors import InputError
from toolkit.common.results import Results
from toolkit.training.checkpoints.state_files import save_tensors
from toolkit.training.report.model_card import CARD, ModelCard

_USAGE = """\
from diffusers import AutoencoderKL

vae = AutoencoderKL.from_pretrained("FOLDER")
latents = vae.encode(frames).latent_dist.mean
restored = vae.decode(latents).sample"""
_NOTES = (
    "`frames` are (batch, 3, height, width) RGB from -1 to 1.",
    "`scaling_factor` is 1. To train a diffusion model on the latents, standardise them on its data.",
)


def export_autoencoder(vae: Any, run: Path, out: Path | None, best: bool = False) -> None:
    """Write the `run`'s `AutoencoderKL` into the folder `out`, by default export/ in the run."""
    out, card = out or run / "export", ModelCard.of_run(run, best)
    if out.is_file():
        raise InputError(f"out={out} is a file, but diffusers loads a folder. Name a folder.")
    results, weights = Results(out, "autoencoder"), out / "diffusion_pytorch_model.safetensors"
    results.check_replaceable(out / "config.json", weights)
    with results.writing(weights) as partial:
        save_tensors(partial, vae.state_dict(), {"format": "pt"})
    # The default scaling_factor is Stable Diffusion's, and means nothing for other weights.
    own = {"scaling_factor": 1.0, "sample_size": max(card.settings["clip.size"])}
    results.write_json(out / "config.json", json.loads(vae.to_json_string()) | own)
    card.write(results, out / CARD, "diffusers", "frame-autoencoder", _USAGE, _NOTES)
    print(f"The autoencoder of step {card.step} is in {out}. Load it with")
    print(f"  vae = diffusers.AutoencoderKL.from_pretrained({str(out)!r})")
