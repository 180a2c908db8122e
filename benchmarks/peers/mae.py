"""MAE with transformers, on a ViT-Tiny."""

from typing import Any

import numpy as np
from transformers import ViTMAEConfig, ViTMAEForPreTraining

from peers.common import DEVICE, Options, fit, images, outputs, parse, restored


def build(options: Options, mask_ratio: float = 0.75) -> Any:
    encoder = {"hidden_size": 192, "num_hidden_layers": 12, "num_attention_heads": 3, "intermediate_size": 768}
    decoder = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
    sizes: dict[str, Any] = encoder | {f"decoder_{name}": value for name, value in decoder.items()}
    return ViTMAEForPreTraining(ViTMAEConfig(image_size=options.size, mask_ratio=mask_ratio, **sizes)).to(DEVICE)


def train(options: Options) -> float:
    model = build(options)
    fit(options, model, images(options, "train"), lambda inputs, _: model(inputs).loss)
    return evaluate(options, model.eval())


def evaluate(options: Options, model: Any = None) -> float:
    model = model or restored(options, build(options))
    return outputs(options, lambda inputs: model(inputs).loss[None], images(options, "test")).mean().item()


def embed(options: Options) -> None:
    encoder = restored(options, build(options, mask_ratio=0.0)).vit
    features = outputs(options, lambda inputs: encoder(inputs).last_hidden_state[:, 0], images(options, "test"))
    np.save(options.folder / "features.npy", features)


def export(options: Options) -> None:
    restored(options, build(options)).vit.save_pretrained(options.folder / "export")


if __name__ == "__main__":
    print(globals()[(options := parse()).verb](options))
