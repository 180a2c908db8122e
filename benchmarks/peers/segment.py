"""Segmentation with segmentation-models-pytorch's U-Net, on SPLIT/NAME.jpg and SPLITannot/NAME.png of four classes."""

import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.transforms.functional import hflip, normalize, pil_to_tensor, to_tensor

from peers.common import DEVICE, Options, fit, loader, outputs, parse, restored

CLASSES = 4


class Pairs(Dataset):
    def __init__(self, options: Options, split: str) -> None:
        self.paths, self.augments = sorted((options.data / split).iterdir()), split == "train"

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        path = self.paths[index]
        image, mask = Image.open(path), Image.open(f"{path.parent}annot/{path.stem}.png")
        if self.augments:
            image = transforms.ColorJitter(0.4, 0, 0.7, 0.015)(image)
            image, mask = (hflip(image), hflip(mask)) if torch.rand(()) < 0.5 else (image, mask)
        return normalize(to_tensor(image), [0.45], [0.225]), pil_to_tensor(mask)[0].long()


def build(options: Options, pretrained: bool = False) -> nn.Module:
    return smp.Unet(f"tu-{options.model}", encoder_weights=pretrained or None, classes=CLASSES).to(DEVICE)


def train(options: Options) -> float:
    model, dice = build(options, pretrained=True), smp.losses.DiceLoss("multiclass")

    def loss(inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits := model(inputs), labels) + dice(logits, labels)

    fit(options, model, Pairs(options, "train"), loss)
    return evaluate(options, model.eval())


@torch.no_grad()
def evaluate(options: Options, model: nn.Module | None = None) -> float:
    model = model or restored(options, build(options))
    counts = [
        smp.metrics.get_stats(model(inputs.to(DEVICE)).argmax(1).cpu(), labels, "multiclass", num_classes=CLASSES)
        for inputs, labels in loader(options, Pairs(options, "val"))
    ]
    return smp.metrics.iou_score(*map(torch.cat, zip(*counts, strict=True)), reduction="macro").item()


def predict(options: Options) -> None:
    model, pairs = restored(options, build(options)), Pairs(options, "val")
    masks = outputs(options, lambda inputs: model(inputs).argmax(1).byte(), pairs)
    for path, mask in zip(pairs.paths, masks, strict=True):
        Image.fromarray(mask.numpy()).save(options.folder / f"{path.stem}.png")


def export(options: Options) -> None:
    example = torch.zeros(2, 3, options.size, options.size, device=DEVICE)
    batch = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(
        restored(options, build(options)), (example,), options.folder / "model.onnx", dynamic_shapes=batch
    )


if __name__ == "__main__":
    print(globals()[(options := parse()).verb](options))
