"""The segmentation presets from launch to scores, and prediction on a very large image.

python benchmarks/segmentation.py camvid DATA OUT     test scores of the preset
python benchmarks/segmentation.py fpn DATA OUT MINUTES BACKBONE RATE   those of a plain loop, on CamVid
python benchmarks/segmentation.py membrane DATA OUT   the preset, on the held-out sections
python benchmarks/segmentation.py large RUN OUT       peak memory of predict on an image of 8,000 x 8,000

Further key=value words go to the recipe. The FPN needs: pip install -e '.[benchmarks]'
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from toolkit import RunSettings, make_accelerator

ROOT = Path(__file__).parents[1]
CLASSES = UNLABELLED = 11  # of CamVid


def launch(*words: object) -> dict[str, float]:
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", ROOT / "recipes/segment.py"]
    started = time.monotonic()
    process = subprocess.Popen(list(map(str, [*command, *words])))
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The recipe failed")
    return {"minutes": (time.monotonic() - started) / 60, "peak_memory_gb": usage.ru_maxrss * 1024 / 1e9}


def train_preset(name: str, data: Path, out: Path, settings: list[str]) -> dict[str, float]:
    """With an empty cache, so that the scan and the decoding are timed too."""
    places = f"data.path={data}", f"run.dir={out / 'run'}", f"data.cache_dir={out / 'cache'}"
    figures = launch(ROOT / f"configs/segment/{name}.yaml", *places, *settings)
    rows = [json.loads(line) for line in (out / "run/metrics.jsonl").read_text().splitlines()]
    return figures | {
        "data_share_of_step": mean(row["load_and_augment_seconds"] * row["steps_per_second"] for row in rows)
    }


def read_camvid(data: Path, split: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Standardised images and their labels, padded to the multiples of 32 that the FPN needs."""
    paths = sorted(path for path in (data / split).iterdir() if path.suffix in (".jpg", ".png"))
    images = torch.from_numpy(np.stack([np.array(Image.open(path)) for path in paths])).permute(0, 3, 1, 2) / 255
    masks = [np.array(Image.open(data / f"{split}annot/{path.stem}.png")) for path in paths]
    labels = torch.from_numpy(np.stack(masks)).long()
    centre, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    padding = (0, -labels.shape[2] % 32, 0, -labels.shape[1] % 32)
    return F.pad((images - centre) / spread, padding).to(device), F.pad(labels, padding, value=UNLABELLED).to(device)


def fpn(data: Path, out: Path, settings: list[str]) -> dict[str, object]:
    """Whole images, flips, cross-entropy and AdamW on a cosine. All of its time goes to training steps."""
    import segmentation_models_pytorch as smp

    minutes, backbone, rate = float(settings[0]), settings[1], float(settings[2])
    device = make_accelerator(RunSettings()).device  # the same threads, kernels and allocator as the recipe
    model = smp.FPN(f"tu-{backbone}", encoder_weights=True, classes=CLASSES).to(
        device, memory_format=torch.channels_last
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    images, labels = read_camvid(data, "train", device)
    started, steps, waiting = time.monotonic(), 0, []  # type: ignore[var-annotated]
    while (progress := (time.monotonic() - started) / (60 * minutes)) < 1:
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * progress)) / 2
        waiting = waiting or list(torch.randperm(len(images), device=device).split(8))
        chosen = waiting.pop()
        flipped = torch.rand(len(chosen), 1, 1, device=device) < 0.5
        inputs = torch.where(flipped[:, None], images[chosen].flip(-1), images[chosen])
        truth = torch.where(flipped, labels[chosen].flip(-1), labels[chosen])
        logits = model(inputs.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        F.cross_entropy(logits, truth, ignore_index=UNLABELLED).backward()
        optimizer.step()
        steps += 1

    images, labels = read_camvid(data, "test", device)
    with torch.no_grad():
        predicted = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(8)])
    counts = smp.metrics.get_stats(predicted, labels, "multiclass", ignore_index=UNLABELLED, num_classes=CLASSES)
    hits, false, missed = (count.sum(0) for count in counts[:3])
    iou = hits / (hits + false + missed)
    return {"steps": steps, "test_mean_iou": iou.mean().item(), "test_iou": iou.tolist()}


def camvid(data: Path, out: Path, settings: list[str]) -> dict[str, object]:
    figures = train_preset("camvid", data, out, settings)
    launch("evaluate", f"run.dir={out / 'run'}", "split=test")
    scores = json.loads((out / "run/evaluation/test/scores.json").read_text())
    per_class = [entry["iou"] for entry in scores["classes"].values()]
    return {**figures, "step": scores["step"], "test_mean_iou": scores["mean_iou"], "test_iou": per_class}


def membrane(data: Path, out: Path, settings: list[str]) -> dict[str, object]:
    figures = train_preset("membrane", data, out, settings)
    scores = json.loads((out / "run/evaluation/final/scores.json").read_text())
    return {**figures, "images": scores["images"], "membrane_dice": scores["classes"]["membrane"]["dice"]}


def large(run: Path, out: Path, settings: list[str]) -> dict[str, object]:
    coarse = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    Image.fromarray(coarse).resize((8000, 8000)).save(out / "large.jpg")
    figures = launch("predict", f"run.dir={run}", f"images={out / 'large.jpg'}", f"out={out}", *settings)
    return {**figures, "mask_size": Image.open(out / "masks/large.png").size}


def main() -> None:
    jobs = {job.__name__: job for job in (camvid, fpn, membrane, large)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    if arguments.out.exists():
        sys.exit(f"{arguments.out} exists, and a resumed run would not be timed in full")
    arguments.out.mkdir(parents=True)
    results = json.dumps(jobs[arguments.job](arguments.source, arguments.out, arguments.settings))
    (arguments.out / "results.json").write_text(results + "\n")
    print(results)


if __name__ == "__main__":
    main()
