"""LoRA on a text classifier from transformers, with padded batches and rare classes.

pip install datasets peft torchmetrics
python examples/lora.py data=reviews.csv
"""

from typing import Any

import datasets
import pandas
import peft
import torch
import torch.nn.functional as F
import transformers
from pydantic import PositiveFloat, PositiveInt
from torch import nn
from torchmetrics.classification import MulticlassF1Score

import toolkit
from toolkit import AbsolutePath, Adjustable, Batch, InputError, RecipeConfig, Run, StepLoader, validate


class Config(RecipeConfig):
    data: AbsolutePath
    """A CSV file with the columns text and label. Rows without a label are left out, and a tenth is held out."""
    base: str = "distilbert/distilbert-base-uncased"
    """The pretrained model: a name on the Hub, or a folder."""
    rank: PositiveInt = 8
    """The rank of each linear layer's update."""
    lr: PositiveFloat = 1e-3
    """Peak learning rate."""
    max_tokens: PositiveInt = 128
    """Longer texts are cut to this many tokens."""
    eval_every: Adjustable[PositiveInt | None] = 100
    """Steps between evaluations. The last step has one in any case."""
    steps: PositiveInt = 300
    batch_size: PositiveInt = 32


def build_model(cfg: Config, facts: dict[str, Any]) -> nn.Module:
    names = dict(enumerate(facts["classes"]))
    base = transformers.AutoModelForSequenceClassification.from_pretrained(cfg.base, id2label=names)
    # A pooler that the base lacks starts at random, so it is trained and saved, as the head is.
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=cfg.rank, target_modules="all-linear", modules_to_save=["pooler"])
    return peft.get_peft_model(base, settings).train()


def load_texts(cfg: Config, tokenizer: Any) -> datasets.DatasetDict:
    try:  # all as text, since a text may be "None" and a label "01"
        rows = pandas.read_csv(cfg.data, usecols=["text", "label"], dtype=str, keep_default_na=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{cfg.data}: {error}. Save it as CSV UTF-8, with commas and the columns text,label."
        ) from None
    rows = rows[rows["label"].str.strip() != ""]
    if rows["label"].nunique() < 2:
        raise InputError(f"{cfg.data} has fewer than two classes. Check its column label.")
    table = datasets.Dataset.from_dict(rows.to_dict("list")).class_encode_column("label")
    cutting = {"truncation": True, "max_length": cfg.max_tokens}
    table = table.map(tokenizer, input_columns="text", batched=True, fn_kwargs=cutting)
    return table.remove_columns("text").train_test_split(0.1, seed=0)


def score(model: nn.Module, batch: Batch) -> dict[str, Any]:
    logits, labels = model(**batch.data).logits, batch.data["labels"]
    return {"val_loss": F.cross_entropy(logits, labels, reduction="none"), "val_f1": (logits, labels)}


def train(cfg: Config) -> nn.Module:
    """Train the adapter, and write it into adapter/ in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.base)
    texts, pad = load_texts(cfg, tokenizer), transformers.DataCollatorWithPadding(tokenizer)
    classes, labels = texts["train"].features["label"].names, torch.tensor(texts["train"]["label"][:])
    facts = {"classes": classes, "training files": toolkit.fingerprint_files([cfg.data])}

    # 1 / √frequency acts twice, in the draws and in the loss, so that each class counts alike.
    class_weights = labels.bincount(minlength=len(classes)).clamp(min=1).rsqrt()
    loader = StepLoader(texts["train"], accelerator, cfg, collate_fn=pad, weights=class_weights[labels])
    class_weights = class_weights.to(accelerator.device)

    network = build_model(cfg, facts).to(accelerator.device)
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], cfg.lr, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, cfg.lr, total_steps=cfg.steps)
    model, optimizer = accelerator.prepare(network, optimizer)
    state, metrics = {"scheduler": scheduler}, {"val_f1": MulticlassF1Score(len(classes))}

    with Run(cfg, accelerator, network, state=state, facts=facts, maximize="val_f1", export_frozen=False) as run:
        for step in run.steps():
            optimizer.zero_grad()
            whole = loader.batch(step)
            for batch in loader.microbatches(whole, model, count=lambda data: class_weights[data["labels"]]):
                logits = model(**batch.data).logits  # (B, classes)
                loss = F.cross_entropy(logits, batch.data["labels"], class_weights, reduction="sum") / batch.count
                accelerator.backward(loss * batch.share)
                run.log(loss=loss)
            toolkit.guarded_step(optimizer, accelerator, max_grad_norm=1)
            run.log(lr=scheduler.get_last_lr()[0])
            scheduler.step()
            if run.every(cfg.eval_every):
                run.report(**validate(model, texts["test"], score, accelerator, cfg, collate_fn=pad, metrics=metrics))
        toolkit.save_adapter(network, run.folder / "adapter")
    return network


if __name__ == "__main__":
    toolkit.main(train)
