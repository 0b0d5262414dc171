"""A slide that kills its process fails alone."""

import os
import subprocess
import sys
import time

from pleo_stage.settings import StudySettings
from pleo_stage.slides.batch import for_each_slide
from pleo_stage.slides.reading import SlideFile

SCRIPT = """
import os, signal, sys
from pathlib import Path
from pleo_stage.core.outputs import claim
from pleo_stage.settings import StudySettings
from pleo_stage.slides.batch import for_each_slide
from pleo_stage.slides.reading import SlideFile

def read(file):
    if file.slide_id.startswith("bad"):
        os.kill(os.getpid(), signal.SIGKILL)
    return {"status": "ok"}

files = [SlideFile(name, Path(name)) for name in ("a", "bad 1", "b", "bad 2", "c")]
with claim(Path("out"), "features", []):
    print(*for_each_slide(read, files, StudySettings(workers=int(sys.argv[1])), "Reading").status)
"""


def run(folder, workers):
    (folder / "script.py").write_text(SCRIPT)
    return subprocess.run([sys.executable, "script.py", str(workers)], cwd=folder, capture_output=True, text=True)


def test_in_a_default_run_on_the_rerun_and_ever_after(tmp_path):
    assert run(tmp_path, 1).returncode < 0
    for _ in range(2):
        done = run(tmp_path, 1)
        assert done.stdout == "ok failed ok failed ok\n"
        assert "bad 1 crashed the process" in done.stderr


def test_with_local_workers_at_once(tmp_path):
    assert run(tmp_path, 2).stdout == "ok failed ok failed ok\n"


def test_on_dask_a_slide_that_waits_behind_it_is_not_blamed(tmp_path):
    import dask
    from distributed import LocalCluster

    def read(file):
        time.sleep(0.3)
        if file.slide_id == "bad":
            os._exit(1)
        return {"status": "ok"}

    files = [SlideFile(name, tmp_path / name) for name in ("bad", "a", "b")]
    # Every slide waits at the one worker, and is given up on when that dies.
    impatient = {"distributed.scheduler.allowed-failures": 0, "distributed.scheduler.worker-saturation": "inf"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1, "threads_per_worker": 1}
    with dask.config.set(impatient), LocalCluster(**options) as cluster:
        status = for_each_slide(read, files, StudySettings(scheduler=cluster.scheduler_address), "Reading")
    assert status.status.tolist() == ["failed", "ok", "ok"]
