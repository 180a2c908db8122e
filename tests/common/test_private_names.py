"""What the toolkit assumes of other libraries' private names, each against their public behaviour."""

import ast
import hashlib
import multiprocessing
import warnings

import pydantic
import pytest
import timm
import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import lr_scheduler

from tests.helpers import ROOT
from toolkit.common import private_names as private

DOCUMENTED = {"_replace", "_asdict", "_fields", "_exit"}  # of NamedTuple and os


def test_no_other_module_uses_a_private_name_that_the_toolkit_does_not_define():
    sources = (path for folder in ("toolkit", "recipes") for path in (ROOT / folder).rglob("*.py"))
    nodes = [(p, node) for p in sources if p.name != "private_names.py" for node in ast.walk(ast.parse(p.read_text()))]
    own, used = set(DOCUMENTED), set()
    for path, node in nodes:
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls"):
            used.add((path.name, node.attr))
        elif isinstance(node, ast.ImportFrom):
            used |= {(path.name, name) for name in (*node.module.split("."), *(each.name for each in node.names))}
    assert not {(file, name) for file, name in used if name[0] == "_" and name[-2:] != "__" and name not in own}


def sgd():
    return torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)


def test_what_was_prepared_is_listed(accelerator):
    model, optimizer = nn.Linear(1, 1), sgd()
    _, *prepared = accelerator.prepare(model, optimizer, lr_scheduler.StepLR(optimizer, 1))
    assert private.prepared_models(accelerator) == [model]
    assert [*private.prepared_optimizers(accelerator), *private.prepared_schedulers(accelerator)] == prepared


def test_a_reset_lets_the_precision_change(accelerator):
    with pytest.raises(ValueError, match="already been initialized"):
        Accelerator(cpu=True, mixed_precision="bf16")
    private.reset_accelerate_state(keep_process_group=False)
    assert Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"


def test_schedulers():
    optimizer = sgd()
    assert not private.has_scheduler(optimizer)
    parts = [lr_scheduler.StepLR(optimizer, 1), lr_scheduler.ConstantLR(optimizer)]
    assert private.has_scheduler(optimizer)
    assert list(getattr(lr_scheduler.ChainedScheduler(parts), private.INNER_SCHEDULERS)) == parts
    private.set_last_lr(plateau := lr_scheduler.ReduceLROnPlateau(optimizer), [3.0])
    assert plateau.get_last_lr() == [3.0]


@pytest.mark.parametrize("marked", [False, True])
def test_a_scheduler_does_not_warn_of_an_optimizer_that_is_marked_as_stepped(marked):
    scheduler = lr_scheduler.StepLR(optimizer := sgd(), 1)
    if marked:
        private.mark_as_stepped(optimizer)
    with warnings.catch_warnings(record=True, action="always") as caught:
        scheduler.step()
    assert bool(caught) != marked


def test_workers_end():
    before = set(multiprocessing.active_children())
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
    (worker,) = set(multiprocessing.active_children()) - before
    private.shut_down_workers(batches)
    assert not worker.is_alive()


def test_ddp_passes_over_excluded_parameters(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        private.exclude_from_ddp(model := nn.Linear(1, 1), ["bias"])
        assert nn.parallel.DistributedDataParallel(model).parameters_to_ignore == {"bias"}
    finally:
        torch.distributed.destroy_process_group()


def test_the_norms_base_classes():
    assert all(issubclass(kind, private.BatchNormBase) for kind in (nn.BatchNorm2d, nn.SyncBatchNorm))
    assert issubclass(nn.InstanceNorm2d, private.NormBase) and not issubclass(nn.GroupNorm, private.NormBase)


def test_foreach_operations_equal_those_on_single_tensors():
    a, b = torch.randn(2, 3), torch.randn(2, 3)
    torch.testing.assert_close(torch.stack(private.foreach_norm([*a])), a.norm(dim=1))
    for name in ("sub", "mul", "add_", "sub_", "mul_", "copy_"):
        rows = [*a.clone()]
        result = getattr(private, f"foreach_{name}")(rows, [*b]) or rows
        torch.testing.assert_close(torch.stack(result), getattr(a.clone(), name)(b))


def test_a_vit_adds_its_class_token_and_positions():
    vit, patches = timm.models.VisionTransformer(8, 4, embed_dim=6, depth=1, num_heads=1), torch.randn(1, 4, 6)
    expected = torch.cat([vit.cls_token, patches], 1) + vit.pos_embed
    torch.testing.assert_close(private.add_prefix_and_positions(vit, patches), expected)


def test_the_compiler_calls_a_constant_function_once_in_place_of_tracing_it():
    calls = []

    @private.constant_when_compiled
    def factor():
        calls.append(None)
        return hashlib.md5(b"").digest()[0]  # which the compiler cannot trace

    scale = torch.compile(lambda x: x * factor(), backend="eager", fullgraph=True)
    assert [scale(torch.ones(())).item() for _ in range(2)] == [0xD4, 0xD4] and len(calls) == 1


def test_pydantic_skips_a_marked_init_for_a_nested_model():
    class Inner(pydantic.BaseModel):
        def __init__(self, **values):
            raise AssertionError

        private.mark_as_base_init(__init__)

    assert isinstance(pydantic.create_model("Outer", inner=(Inner, ...))(inner={}).inner, Inner)
