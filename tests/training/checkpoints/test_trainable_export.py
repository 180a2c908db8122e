import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import assert_identical, weights
from tests.training.frozen_recipe import Config, build_model, call
from toolkit import InputError, load_config, load_run, load_trained
from toolkit.training.checkpoints.weights import read_weights


def export_alone(*words):
    trained = call("export_frozen=false", *words)
    shutil.rmtree("a/checkpoints")
    return trained


def test_it_holds_what_trains_or_changed_and_loads_in_every_way():
    call("export_frozen=false", "edit_at=1", "run.stop_at_step=3")
    trained = export_alone()
    statistics = {"2.running_mean", "2.running_var", "2.num_batches_tracked"}
    head = {f"{layer}.{kind}" for layer in (3, 4, 5) for kind in ("weight", "bias")}
    assert weights("a").keys() == {"0.weight", *statistics, *head}
    assert_identical(load_run("a", build_model).model.state_dict(), trained)
    model = build_model(cfg := load_config(Config, ["run.dir=a"], trained=True))
    assert load_trained(model, cfg) == 6
    assert_identical(model.state_dict(), trained)
    save_file({name: tensor.clone() for name, tensor in trained.items()}, "whole.safetensors")
    assert_identical(call("run.dir=b", "run.init_from=a"), call("run.dir=c", "run.init_from=whole.safetensors"))
    with pytest.raises(InputError, match="only the trainable weights"):
        read_weights(Path("a"))


def test_a_random_base_is_rebuilt_from_the_seed_and_another_one_is_refused():
    trained = export_alone("random_base=true", "run.seed=3")
    before = torch.get_rng_state()
    assert_identical(load_run("a", build_model).model.state_dict(), trained)
    assert torch.get_rng_state().equal(before)
    refusal = r"not as they were in training: 0\.weight, 1\.weight\n"
    cfg = load_config(Config, ["run.dir=a"], trained=True)
    with pytest.raises(InputError, match=refusal):
        load_trained(build_model(cfg), cfg)
    with pytest.raises(InputError, match=refusal):
        call("run.dir=b", "run.init_from=a")
    call("run.dir=c", "run.init_from=a", "run.init_skip=[0.*,1.*]", "steps=1")


def test_frozen_weights_that_came_from_init_from_are_exported():
    call("run.dir=source", "random_base=true", "steps=1")
    trained = export_alone("run.init_from=source", "steps=1")
    assert_identical(load_run("a", build_model).model.state_dict(), trained)
