"""The setting `balance`, by counting what the steps are given."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import toolkit
from tests import tiny
from tests.pretraining.folders import write_images
from tests.segmentation.files import TINTS, grey, save
from toolkit import segmentation


@pytest.fixture
def batches(monkeypatch):
    seen, batch = [], toolkit.StepLoader.batch

    def recorded(loader, step):
        seen.append(batch(loader, step))
        return seen[-1]

    monkeypatch.setattr(toolkit.StepLoader, "batch", recorded)
    return seen


@pytest.mark.parametrize(
    ("mode", "balance", "expected"), [("full", 1, [7, 7, 7]), ("linear", 0.5, [3, 6, 12]), ("linear", 0, [1, 4, 16])]
)
def test_an_epoch_of_classify_holds_the_promised_shares(mode, balance, expected, batches, capsys):
    write_images(splits=(("train", 16), ("val", 1)))
    for name, kept in (("blue", 1), ("green", 4)):
        for index in range(kept, 16):
            Path(f"data/train/{name}/{index}.png").unlink()
    tiny.call("classify", "train", f"{tiny.WORDS['classify']} mode={mode} balance={balance} batch_size=21 steps=10")
    drawn = torch.cat([batch.data[1 if mode == "linear" else 2] for batch in batches]).bincount() / 10
    assert drawn.tolist() == pytest.approx(expected, abs=0.9)
    assert bool(re.search(rf"blue +4.76% +{expected[0] / 21:.2%}", capsys.readouterr().out)) == bool(balance)


def test_segment_repeats_the_images_of_a_rare_class(batches, capsys, monkeypatch):
    monkeypatch.setattr(segmentation, "save_overlays", lambda *arguments: None)
    for index in range(4):
        labels = np.zeros((32, 32), int)
        labels[16:] = 1 if index else 2
        save(f"data/images/{index}.png", TINTS[labels])
        save(f"data/masks/{index}.png", grey(labels))
    words = f"{tiny.WORDS['segment']} data.val_names=[] data.val_fraction=0 steps=3 balance=1"
    tiny.call("segment", "train", words)
    # The weights are 4 for the first image and 4/3 for each other, so it is half of every epoch.
    assert [int((batch.data[1] == 2).flatten(1).any(1).sum()) for batch in batches] == [2, 2, 2]
    assert re.search(r"2 +12.50% +25.00%", capsys.readouterr().out)
    with pytest.raises(toolkit.InputError, match="Set balance=0"):
        tiny.call("segment", "train", f"{words} data.fit=crop data.rare_crops=1")
