"""Small pictures in tar shards: loading speed beside the libraries' own loader, memory, and the time to resume.

    python benchmarks/streams.py

It needs the `streams` extra. Both loaders read the same `datasets` stream, shuffle it with a buffer of 1,000, and
decode, flip and stack the pictures.
"""

import argparse
import contextlib
import io
import itertools
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import datasets
import numpy as np
import psutil
import torch
from PIL import Image
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision.transforms import v2

import toolkit

BATCH_SIZE, SIDE, PER_SHARD = 100, 32, 1000
FLIP = v2.RandomHorizontalFlip()


def write_shards(folder: Path, count: int) -> list[str]:
    generator, paths = np.random.default_rng(0), []
    for start in range(0, count, PER_SHARD):
        paths.append(str(folder / f"train-{start // PER_SHARD:05d}.tar"))
        with tarfile.open(paths[-1], "w") as archive:
            for number in range(start, min(start + PER_SHARD, count)):
                picture = Image.fromarray(generator.integers(0, 256, (8, 8, 3), np.uint8)).resize((SIDE, SIDE))
                picture.save(file := io.BytesIO(), "JPEG")
                for ending, content in (("jpg", file.getvalue()), ("cls", str(number % 10).encode())):
                    member = tarfile.TarInfo(f"{number:08d}.{ending}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return paths


def prepare(sample: dict[str, Any]) -> dict[str, Any]:
    return {"pixels": v2.functional.pil_to_tensor(FLIP(sample["jpg"])), "label": sample["cls"]}


def library_batches(dataset: Any, workers: int) -> Iterator[Any]:
    """With the preparation in the collator, which is quicker than `map`."""
    shuffled = dataset.shuffle(seed=0, buffer_size=1000)

    def collate(samples: list[Any]) -> Any:
        return torch.utils.data.default_collate(list(map(prepare, samples)))

    yield from StatefulDataLoader(shuffled, BATCH_SIZE, num_workers=workers, collate_fn=collate)


def toolkit_batches(dataset: Any, workers: int) -> Iterator[Any]:
    cfg = toolkit.RecipeConfig(batch_size=BATCH_SIZE, run=toolkit.RunSettings(workers=workers, threads=1))
    loader = toolkit.StepLoader(toolkit.Stream(dataset, prepare), toolkit.make_accelerator(cfg.run), cfg)
    return (loader.batch(step).data for step in itertools.count())


def megabytes() -> float:
    """Of this process and its workers, with each shared page counted once."""
    own = psutil.Process()
    return sum(each.memory_full_info().pss for each in (own, *own.children())) / 1e6


def samples_per_second(batches: Callable[[Any, int], Iterator[Any]], dataset: Any, workers: int, steps: int) -> float:
    started = time.perf_counter()
    samples = sum(len(batch["label"]) for batch in itertools.islice(batches(dataset, workers), steps))
    return samples / (time.perf_counter() - started)


def run_until(dataset: Any, folder: Path, steps: int, stop: int, workers: int) -> tuple[float, list[float]]:
    """The seconds from building the loader to the first batch, and the memory after each tenth of the run."""
    settings = toolkit.RunSettings(dir=folder, workers=workers, threads=1, stop_at_step=stop, trackers=())
    cfg, waited, memory = toolkit.RecipeConfig(steps=steps, batch_size=BATCH_SIZE, run=settings), 0.0, []
    accelerator, started = toolkit.make_accelerator(settings), time.perf_counter()
    loader = toolkit.StepLoader(toolkit.Stream(dataset, prepare), accelerator, cfg)
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    with contextlib.redirect_stdout(io.StringIO()), toolkit.Run(cfg, accelerator, model) as run:
        for step in run.steps():
            loader.batch(step)
            waited = waited or time.perf_counter() - started
            if step % (steps // 10) == steps // 20:
                memory.append(megabytes())
    return waited, memory


def main(count: int, workers: list[int], repeats: int, scratch: Path) -> None:
    paths, steps = write_shards(scratch, count), count // BATCH_SIZE
    dataset = datasets.load_dataset("webdataset", data_files=paths, split="train", streaming=True)
    print(f"{count:,} pictures of {SIDE} pixels in {len(paths)} shards, {steps} steps")
    for number in workers:
        pairs = [
            [samples_per_second(batches, dataset, number, steps) for batches in (library_batches, toolkit_batches)]
            for _ in range(repeats)
        ]
        theirs, ours = map(median, zip(*pairs, strict=True))
        ratios = ", ".join(f"{b / a:.2f}" for a, b in pairs)
        print(f"{number} workers: {ours:,.0f} samples/s; the libraries' loader {theirs:,.0f} ({ratios})", flush=True)

    stops = [1, 2, steps // 10, steps // 10 + 1, steps // 2, steps // 2 + 1, steps - 2, steps - 1, steps]
    for done, stop in itertools.pairwise([0, *stops]):
        waited, _ = run_until(dataset, scratch / "run", steps, stop, workers[-1])
        print(f"first batch after step {done}: {waited:.2f} s", flush=True)
    _, memory = run_until(dataset, scratch / "straight", steps, steps, workers[-1])
    print("MB through a straight run:", *(f"{each:.0f}" for each in memory))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pictures", type=int, default=100_000)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.pictures < 4 * PER_SHARD or arguments.repeats < 1:
        parser.error(f"give at least {4 * PER_SHARD} pictures and one repeat")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "'set_vital' is deprecated")
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.pictures, arguments.workers, arguments.repeats, Path(temporary))
