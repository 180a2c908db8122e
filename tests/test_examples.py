"""The two examples learn, pass the check and survive kills."""

import csv
import random
from pathlib import Path

import peft
import pytest
import torch
import transformers

import toolkit
from examples import lora
from tests import streams
from tests.commands.test_check import MICROBATCHES, check
from tests.helpers import ROOT, fork, launch, summary

WORDS = {"common": "red rose ruby", "rare": "blue sky sea", "rarer": "green leaf moss"}
FILLERS = ["a", "the", "of", "and", "None"]


def write_lora_inputs():
    chance, vocabulary = random.Random(0), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS]
    vocabulary += " ".join(WORDS.values()).split()
    transformers.BertTokenizer({word: number for number, word in enumerate(vocabulary)}).save_pretrained("base")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(vocabulary), **sizes, initializer_range=0.2)
    base = transformers.BertForMaskedLM(config)  # which has no pooler
    base.bert.embeddings.position_embeddings.weight.data.zero_()  # random ones would drown the words
    base.bert.embeddings.token_type_embeddings.weight.data.zero_()
    base.save_pretrained("base")
    with Path("texts.csv").open("w", newline="") as file:
        rows = [("text", "label"), ("None", "common"), ("", "common"), ("", "")]
        for label in chance.choices(list(WORDS), [16, 4, 2], k=300):
            words = [*chance.choices(FILLERS, k=chance.randrange(5)), chance.choice(WORDS[label].split())]
            rows.append((" ".join(words), label))
        csv.writer(file).writerows(rows)
    return f"data={Path.cwd()}/texts.csv base={Path.cwd()}/base batch_size=8 lr=0.01"


def write_shards_inputs():
    for split, sizes in (("train", [20, 31, 25]), ("val", [7, 6])):
        streams.write_tars("tars", sizes, split, label=lambda number: number % 3, side=16)
    return f"data={Path.cwd()}/tars classes=3 model=test_resnet size=32 batch_size=8 shuffle_buffer=10"


INPUTS = {"lora": write_lora_inputs, "shards": write_shards_inputs}


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


def test_lora_learns_rare_classes_and_its_adapter_loads_without_the_toolkit():
    words = write_lora_inputs().split()
    trained = lora.train(toolkit.load_config(lora.Config, [*words, "steps=100", "run.dir=a"])).eval()
    assert summary("a")["metrics"]["val_f1"] > 0.9
    inputs = transformers.AutoTokenizer.from_pretrained("base")(
        ["a sky", "the of moss"], padding=True, return_tensors="pt"
    )
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    with torch.no_grad():
        expected = trained(**inputs).logits
        assert expected.argmax(1).tolist() == [1, 2]
        for model in (peft.PeftModel.from_pretrained(base, "a/adapter"), toolkit.load_run("a", lora.build_model).model):
            torch.testing.assert_close(model.cpu().eval()(**inputs).logits, expected)


@pytest.mark.parametrize("start", [fork, pytest.param(launch, marks=pytest.mark.slow)])
def test_the_shards_are_learnt_on_two_processes_with_workers(start):
    start("examples/shards.py", *write_shards_inputs().split(), "steps=50", "run.workers=2", "run.dir=a", processes=2)
    assert summary("a")["processes"] == 2 and summary("a")["metrics"]["val_accuracy"] == 1


@pytest.mark.parametrize(("name", "cause"), [("lora", "dropout"), ("shards", "BatchNorm")])
def test_they_pass_the_check(name, cause):
    rows = check(ROOT / f"examples/{name}.py", *INPUTS[name]().split(), "steps=4")
    assert rows.pop(MICROBATCHES)[1].count(cause) == 1
    assert [verdict for verdict, _ in rows.values()] == ["ok"] * (7 + (name == "lora")), rows  # and its adapter


@pytest.mark.parametrize("name", INPUTS)
def test_killed_on_one_process_and_on_two_they_end_like_their_twins(name):
    settings = f"{INPUTS[name]()} microbatch_size=3 run.workers={1 + (name == 'shards')} eval_every=20"
    output = fork("benchmarks/kills.py", "--kills", 2, "--script", ROOT / f"examples/{name}.py", "--settings", settings)
    assert "4 kills" in output and "on 2" in output and "True" in output and "False" not in output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\ncafé,a\n".encode("cp1252"), "CSV UTF-8"),
        (b"text;label\nwell, yes;a\n", "with commas"),
        (b"text,label\nyes,a\nno,\n", "fewer than two classes"),
    ],
)
def test_lora_says_how_to_save_a_table(content, message):
    Path("texts.csv").write_bytes(content)
    with pytest.raises(toolkit.InputError, match=message):
        lora.load_texts(lora.Config(data="texts.csv"), None)
