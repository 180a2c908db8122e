"""The room that ten checkpoints of a LoRA run take, against the size of the base model.

    python benchmarks/checkpoint_size.py

It needs peft and transformers, and downloads the model. The exit status is 1 if they take 1.2 times the base or more.
"""

import argparse
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import peft
import torch
from transformers import AutoModel

import toolkit

CHECKPOINTS, LIMIT = 10, 1.2


def room(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))


def train(name: str, rank: int, folder: Path) -> tuple[int, list[float]]:
    """Returns the base model's bytes, and the seconds that each save took."""
    settings = {"dir": folder, "checkpoint_every": 1, "keep_last": CHECKPOINTS, "trackers": []}
    cfg = toolkit.RecipeConfig.model_validate({"steps": CHECKPOINTS, "run": settings})
    accelerator = toolkit.make_accelerator(cfg.run)
    base = AutoModel.from_pretrained(name)
    base_bytes = sum(tensor.nbytes for tensor in base.state_dict().values())
    lora = peft.LoraConfig(r=rank, target_modules=r".*\.(query|value|q_proj|v_proj)")
    network = peft.get_peft_model(base, lora).to(accelerator.device)
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    model, optimizer = accelerator.prepare(network, torch.optim.AdamW(trainable, 1e-3, fused=True))
    moments = []  # the start and the end of each step, between which the run saves
    with toolkit.Run(cfg, accelerator, network) as run:
        for _ in run.steps():
            moments.append(time.perf_counter())
            optimizer.zero_grad()
            images = torch.rand(2, 3, 56, 56, device=accelerator.device)
            accelerator.backward(model(pixel_values=images).pooler_output.square().mean())
            toolkit.guarded_step(optimizer, accelerator)
            moments.append(time.perf_counter())
        toolkit.save_adapter(network, folder / "adapter")
    return base_bytes, [end - start for start, end in pairwise(moments)][1::2]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="facebook/dinov2-small", help="a vision transformer")
    parser.add_argument("--rank", type=int, default=4, help="of the adapters on the queries and values")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        base_bytes, seconds = train(arguments.model, arguments.rank, folder)
        sizes = {
            "base model": base_bytes,
            "adapter": room(folder / "adapter"),
            "model.safetensors": (folder / "model.safetensors").stat().st_size,
            "checkpoints": room(folder / "checkpoints"),
        }
    for label, size in sizes.items():
        print(f"{label:36}{size / 1e6:8.1f} MB{size / base_bytes:8.3f} x")
    print(f"The first save took {seconds[0]:.2f} s, and a later one typically {statistics.median(seconds[1:]):.2f} s")
    sys.exit(sizes["checkpoints"] >= LIMIT * base_bytes)
