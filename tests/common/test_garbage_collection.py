import subprocess
import sys
from pathlib import Path

from toolkit.common import garbage_collection

SCRIPT = """
import atexit, gc, runpy, sys

atexit.register(lambda: print(gc.get_freeze_count() > 0))
log = open("global.txt", "w")

@runpy.run_path(sys.argv[1])["existing_objects_frozen"]()
def work():
    print(gc.get_freeze_count() > 0)
    cycle = [Parting()]
    cycle.append(cycle)
    log.write("kept")

class Parting:
    def __del__(self):
        print("finalised")

work()
print(gc.get_freeze_count() > 0)
"""


def test_objects_are_frozen_in_the_work_and_at_exit_and_a_script_loses_nothing_by_it():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, garbage_collection.__file__], text=True)
    assert output.split() == ["True", "finalised", "False", "True"]
    assert Path("global.txt").read_text() == "kept"
