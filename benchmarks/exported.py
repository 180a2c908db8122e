"""Whether ONNX exports give predict's answers where only onnxruntime and NumPy are installed, and how fast.

python benchmarks/exported.py segment|classify RUN IMAGES NEW_FOLDER [key=value ...]

Up to 200 of the images are used, a third each as they are, enlarged and cropped. The words go to export and predict.
Times are CPU time on one thread, from a decoded image to its answer, with the two libraries taking turns.
"""

import csv
import importlib
import json
import subprocess
import sys
import time
import venv
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image

import toolkit
from toolkit.images.files import images_below, read_rgb
from toolkit.segmentation import Classes

MOST_IMAGES, TIMED_IMAGES, TURNS = 200, 8, 3
ALONE = """
import importlib.util, json, sys, time
import numpy as np, onnxruntime

assert not any(map(importlib.util.find_spec, ["torch", "PIL", "toolkit"]))
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
seconds = []
for path in sys.argv[2:]:
    image, started = np.load(path), time.process_time()
    answer = session.run(None, {"images": image[None]})[0][0].argmax(0)
    seconds.append(time.process_time() - started)
    np.save(path.replace(".npy", "-answer.npy"), answer)
print(json.dumps([json.loads(session.get_modelmeta().custom_metadata_map["classes"]), seconds]))
"""


def write_images(source: Path, folder: Path) -> list[Path]:
    """Each as a PNG for predict and as an array beside it, since the new environment decodes nothing."""
    paths, random = images_below(source), np.random.default_rng(0)
    folder.mkdir(parents=True)
    for index, path in enumerate(paths[:: -(-len(paths) // MOST_IMAGES)]):
        image = Image.fromarray(read_rgb(path))
        if index % 3 == 1:
            width, height = (random.uniform(1, 2.5, 2) * image.size).astype(int).tolist()
            image = image.resize((width, height))
        elif index % 3 == 2:
            width, height = (random.uniform(0.4, 1, 2) * image.size).astype(int).tolist()
            image = image.crop((0, 0, width, height))
        image.save(folder / f"{index:03}.png")
        np.save(folder / f"{index:03}.npy", np.array(image))
    return sorted(folder.glob("*.npy"))


def main(name: str, run: str, images: str, new_folder: str, *words: str) -> None:
    recipe, folder = importlib.import_module(f"toolkit.recipes.{name}"), Path(new_folder)
    arrays = write_images(Path(images), folder / "images")
    predictions = folder / ("predictions" if name == "segment" else "predictions.csv")
    for verb, own in (
        (recipe.export, ["export.format=onnx", f"out={folder / 'model.onnx'}"]),
        (recipe.predict, [f"images={folder / 'images'}", f"out={predictions}"]),
    ):
        verb(toolkit.load_config(recipe.Config, [f"run.dir={run}", "run.threads=1", *words, *own], trained=True))
    venv.create(folder / "venv", with_pip=False)
    python = folder / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "onnxruntime"], check=True)

    def alone(paths: list[Path]) -> tuple[list[str], list[float]]:
        return json.loads(subprocess.check_output([python, "-I", "-c", ALONE, folder / "model.onnx", *paths]))

    names, _ = alone(arrays)
    answers = [np.load(path.with_name(f"{path.stem}-answer.npy")) for path in arrays]
    loaded = toolkit.load_run(run, recipe.build_model, *words, device="cpu")
    if name == "segment":
        classes = Classes.from_json(toolkit.trained_facts(loaded.cfg, "classes")["classes"])
        masks = (classes.read_mask(predictions / f"masks/{path.stem}.png") for path in arrays)
        equal = [mask == answer for mask, answer in zip(masks, answers, strict=True)]
        share = sum(each.sum() for each in equal) / sum(each.size for each in equal)
        print(f"{len(equal)} images: {share:.4%} of pixels agree, and {min(map(np.mean, equal)):.4%} in the worst")
    else:
        rows = csv.DictReader(predictions.read_text().splitlines())
        agreeing = sum(row["class"] == names[answer] for row, answer in zip(rows, answers, strict=True))
        print(f"{agreeing} of {len(answers)} images agree")
    print(f"The answers use {len(np.unique(np.concatenate(answers, axis=None)))} of {len(names)} classes")

    torch.set_num_threads(1)
    timed, ours, theirs = arrays[::3][:TIMED_IMAGES], [], []
    for _ in range(TURNS):
        theirs += alone(timed)[1]
        for image in map(np.load, timed):
            started = time.process_time()
            loaded.predict(image)
            ours.append(time.process_time() - started)
    print(f"For an image as it is: PyTorch {1000 * median(ours):.2f} ms, onnxruntime {1000 * median(theirs):.2f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 4 else sys.exit(__doc__)
