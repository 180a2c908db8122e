import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers

from recipes import mae
from toolkit import InputError
from toolkit.pretraining import EncoderSettings, make_encoder, open_source
from toolkit.pretraining.models.patches import sincos_positions

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.1]


def encoder_of(trains="all", **settings):
    settings = EncoderSettings(**settings)
    return make_encoder(settings, open_source(settings), trains)


def publish(model):
    for name, parameter in model.named_parameters():  # so that no two tensors could be swapped unnoticed
        if "pos" not in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("published")
    Path("published/preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return model.eval()


@torch.no_grad()
def check_mae_parity(theirs, name, decoder, normalize=False):
    ours = mae.build_model(mae.Config(encoder={"name": name}, decoder=decoder)).eval()
    images, draws = torch.rand(2, 3, *ours.encoder.spec.size), torch.rand(2, ours.patches)
    expected, (predicted, hidden) = theirs(ours.encoder.standardize(images), noise=draws), ours(images, draws)
    assert hidden.equal(expected.mask.bool())
    torch.testing.assert_close(predicted, expected.logits, atol=1e-4, rtol=0)
    loss = mae.compute_loss(ours.encoder, images, predicted, hidden, normalize).mean()
    torch.testing.assert_close(loss, expected.loss, atol=1e-4, rtol=0)
    return ours


@pytest.mark.real_data
def test_the_published_mae_matches_transformers():
    try:
        theirs = transformers.ViTMAEForPreTraining.from_pretrained("facebook/vit-mae-base")
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
    ours = check_mae_parity(theirs, "facebook/vit-mae-base", {"width": 512, "depth": 8, "heads": 16})
    scratch = mae.build_model(mae.Config(encoder={"name": "vit_base_patch16_224", "depth": 1}))
    torch.testing.assert_close(scratch.encoder.network.pos_embed, ours.encoder.network.pos_embed, atol=1e-6, rtol=0)


@pytest.mark.parametrize("normalize", [False, True])
def test_a_small_mae_matches_transformers(normalize):
    decoder = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    settings = {f"decoder_{name}": value for name, value in decoder.items()} | {"norm_pix_loss": normalize}
    theirs = publish(
        transformers.ViTMAEForPreTraining(transformers.ViTMAEConfig(**SMALL, **settings, intermediate_size=48))
    )

    theirs.decoder.decoder_pos_embed.data[0] = F.pad(sincos_positions((4, 4), 16), (0, 0, 1, 0))
    check_mae_parity(theirs, "published", {"width": 16, "depth": 1}, normalize)
    assert "not its decoder" in mae.build_model(mae.Config(encoder={"name": "published"})).encoder.describe()


@pytest.mark.parametrize("kind", ["ViT", "Dinov2"])
@pytest.mark.parametrize("size", [(16, 16), (24, 24)])
def test_published_vits_give_transformers_features_at_any_size(kind, size):
    config = getattr(transformers, f"{kind}Config")(**SMALL, intermediate_size=48)
    theirs, images = publish(getattr(transformers, f"{kind}Model")(config)), torch.rand(2, 3, *size)
    standardized = (images - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    tokens = theirs(standardized, interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(encoder_of(name="published", size=size)(images), tokens[:, 0], atol=1e-4, rtol=0)
    mean = encoder_of(name="published", size=size, pool="mean")(images)
    torch.testing.assert_close(mean, tokens[:, 1:].mean(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_a_folder_that_timm_saved(name):
    theirs = timm.create_model(name).eval()
    timm.models._hub.save_for_hf(theirs, "saved", safe_serialization=True)
    ours, images = encoder_of(name="saved").eval(), torch.rand(1, 3, 160, 160)
    expected = theirs.forward_head(theirs.forward_features(ours.standardize(images)), pre_logits=True)
    torch.testing.assert_close(ours(images), expected)
    assert not encoder_of(name="saved", pretrained=False).eval()(images).allclose(expected)
    if name == "test_vit":
        assert encoder_of(name="saved", patch_size=8, size=(32, 64))(torch.rand(1, 3, 32, 64)).shape == expected.shape
    shutil.move("saved/model.safetensors", "saved/pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled weights are never loaded"):
        encoder_of(name="saved")


@pytest.mark.parametrize("kind", ["shallow", "deep"])
def test_prompts_follow_the_tokens_and_learn_apart(kind):
    encoder, images = encoder_of(width=16, depth=2, prompts=kind, prompt_count=3), torch.rand(2, 3, 32, 32)
    first, second = encoder.network.blocks
    prompts = encoder.prompts[:, None].expand(-1, 2, -1, -1)
    tokens = first(torch.cat([*encoder.embed(images), prompts[0]], dim=1))
    tokens = second(torch.cat([tokens[:, :65], prompts[1]], dim=1) if kind == "deep" else tokens)
    features = encoder(images)
    torch.testing.assert_close(features, encoder.network.norm(tokens[:, 0]))
    (features * torch.randn(16)).sum().backward()
    assert len(encoder.prompts.grad.flatten(0, 1).unique(dim=0)) == (6 if kind == "deep" else 3)


def test_base_has_184320_deep_prompt_values():
    with torch.device("meta"):
        assert encoder_of(name="vit_base_patch16_224", prompts="deep").prompts.numel() == 184_320


@pytest.mark.parametrize("name", ["mini_vit", "mini_resnet"])
def test_checkpointing_keeps_less_and_changes_no_gradient(name):
    def run(checkpointing):
        torch.manual_seed(0)
        encoder, kept = encoder_of(name=name, width=16, depth=4, checkpointing=checkpointing), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            loss = (encoder(torch.rand(4, 3, 32, 32)) * torch.randn(encoder.width)).sum()
        return torch.autograd.grad(loss, list(encoder.parameters())), sum(kept)

    (plain, more), (recomputed, less) = run(False), run(True)
    torch.testing.assert_close(recomputed, plain)
    assert less < 0.7 * more


def test_the_small_stem_is_used_where_it_fits():
    def stem(**settings):
        network = encoder_of(name="resnet18", width=8, depth=1, **settings).network
        return network.conv1.kernel_size[0], network.conv1.stride[0], type(network.maxpool).__name__

    assert stem(size=32) == (3, 1, "Identity") and stem(size=32, stem_stride=2) == (3, 2, "Identity")
    assert stem(size=96) == stem(size=32, stem_stride=4) == (7, 2, "MaxPool2d")
    assert encoder_of(name="test_efficientnet", size=32)(torch.rand(2, 3, 32, 32)).ndim == 2


def test_eps_and_drop_path_act():
    images, encoder = torch.rand(8, 3, 32, 32), encoder_of(width=16, drop_path=0.5, norm_eps=1e-3)
    assert encoder.network.norm.eps == 1e-3 and not encoder(images).equal(encoder(images))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "resnt18"}, "Did you mean resnet18"),
        ({"name": "./runs/missing"}, "no folder"),
        ({"name": "."}, "no trained weights"),
        ({"pretrained": True}, "no published weights"),
        ({"size": 30}, r"encoder.size='\[32, 32\]'"),
        ({"width": 30}, "timm cannot build"),
        ({"stem_stride": 1}, "needs a ResNet"),
        ({"name": "mini_resnet", "prompts": "deep"}, "plain vision transformers"),
        ({"prompts": "deep", "trains": "prompts"}, "needs prompts and trained weights"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        encoder_of(**settings)
