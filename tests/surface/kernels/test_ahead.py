import subprocess
import sys

from tests.helpers import environment
from tests.recipes.test_ndsdf import SCENES, train
from toolkit.surface.kernels import ahead

COMPILES_ADAM = """
import torch
from toolkit.surface.kernels import ahead
torch.set_num_threads(2)
ahead.KERNELS = {"step.adam": ahead.KERNELS["step.adam"]}
ahead.compile_ahead(torch.device("cpu"))
adam, table = ahead.load_kernels("step.adam"), torch.ones(3, 2)
adam.update_rows(table, torch.ones(3, 2), torch.zeros(3, 2), torch.zeros(3, 2), 1, 0.25, 0.9, 0.99, 0, 0)
print(len(ahead._compilers), adam._update.stats.cache_hits.total(), round(float(table.mean()), 4))
"""


def test_the_listed_types_are_those_that_a_step_uses():
    train(f"data.path={SCENES['fused']('scene')}", "steps=2", "optimizer.kind=lazy_adamw", "data.fusion.cell_size=0.1")
    for module in ahead.KERNELS:
        for kernel, signature in ahead.signatures(module):
            assert signature in kernel.signatures, (module, kernel.__name__)


def test_another_process_fills_an_empty_cache_and_a_later_run_starts_none(tmp_path):
    variables = environment() | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    command = [sys.executable, "-c", COMPILES_ADAM]
    first, second = (subprocess.run(command, env=variables, capture_output=True, text=True) for _ in range(2))
    assert (first.stdout.split(), second.stdout.split()) == (["1", "1", "0.75"], ["0", "1", "0.75"])
    assert "Compiling" in first.stderr and "Compiling" not in second.stderr
