import os
import subprocess
import sys

KERNEL = """
import sys
from helper import step
from gmdist.jit import kernel

@kernel
def shifted(x):
    return step(x)

print(shifted(eval(sys.argv[1])), sum(shifted.stats.cache_hits.values()))
"""
HELPER = "from gmdist.jit import inline\nstep = inline(lambda x: x + {})\n"


def run(folder, argument):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "NUMBA_CACHE_DIR": str(folder / "cache")}
    return subprocess.check_output([sys.executable, folder / "main.py", argument], env=environment, text=True).split()


def test_the_cache_follows_helpers_and_keeps_signatures_apart(tmp_path):
    (tmp_path / "main.py").write_text(KERNEL)
    (tmp_path / "helper.py").write_text(HELPER.format(1))
    assert run(tmp_path, "1") == ["2", "0"]
    (first,) = (tmp_path / "cache").rglob("*.nb?")
    first.rename(tmp_path / "aside")  # as if this worker's file had not landed when the next one saved
    assert run(tmp_path, "0.5") == ["1.5", "0"]
    (tmp_path / "aside").replace(first)
    assert (run(tmp_path, "1"), run(tmp_path, "0.5")) == (["2", "1"], ["1.5", "1"])
    (tmp_path / "helper.py").write_text(HELPER.format(7))
    assert run(tmp_path, "1") == ["8", "0"]
