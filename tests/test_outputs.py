"""The one mechanism that decides which files may be replaced."""

import os
import shutil
import subprocess
import sys
import threading
import time

import pytest

from pleo_stage.core.cache import cached, retry_next_time
from pleo_stage.core.outputs import claim, replacing
from pleo_stage.files import InputError, as_paths, find_files, fingerprint
from pleo_stage.slides.reading import SlideFile


def visible(folder):
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return {str(path): (folder / path).read_text() for path in paths if not str(path).startswith(".")}


def slide(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return SlideFile(path.stem, path)


def run(out, file, **options):
    with claim(out, "nuclei", ["{}.txt", "{}.part*.txt"], [file], **options):
        (out / f"{file.slide_id}.txt").write_text(f"from {file.path.read_text()}")


def save_model(folder, text):
    with replacing(folder, "train", ["model.json"]) as scratch:
        (scratch / "report").mkdir()
        for name in ("model.json", "report/curve.csv"):
            (scratch / name).write_text(text)


def test_another_slide_of_the_same_name_is_refused_even_after_the_first_has_gone(tmp_path):
    run(tmp_path / "out", slide(tmp_path / "a/1.tif", "one"))
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(InputError, match="another slide called '1'"):
        run(tmp_path / "out", slide(tmp_path / "b/1.tif", "two"))
    run(tmp_path / "out", slide(tmp_path / "c/1.tif", "one"))
    assert visible(tmp_path / "out") == {"1.txt": "from one"}


def test_results_of_a_slide_that_changed_in_its_place_are_kept_out_of_sight(tmp_path):
    for content in ("one", "two"):
        run(tmp_path / "out", slide(tmp_path / "1.tif", content))
    assert visible(tmp_path / "out") == {"1.txt": "from two"}
    assert [path.read_text() for path in (tmp_path / "out/.pleo_stage/replaced").rglob("1.txt")] == ["from one"]


def test_other_settings_need_replace_and_a_failed_attempt_changes_nothing(tmp_path):
    out, file = tmp_path / "out", slide(tmp_path / "1.tif", "one")
    run(out, file, made_with={"stain": "slide"})
    with pytest.raises(InputError, match="stain = slide, not none.*--replace"):
        run(out, file, made_with={"stain": "none"})
    with pytest.raises(MemoryError), claim(out, "nuclei", ["{}.txt"], [file], (), {"stain": "none"}, replace=True):
        raise MemoryError
    run(out, file, made_with={"stain": "slide"})
    run(out, file, made_with={"stain": "none"}, replace=True)
    run(out, file, made_with={"stain": "none"})
    assert visible(out) == {"1.txt": "from one"}


def test_a_name_that_was_claimed_but_not_written_is_still_the_users_to_take(tmp_path):
    with claim(tmp_path, "nuclei", ["a.labels.tif"]):
        pass
    (tmp_path / "a.labels.tif").write_text("mine")
    with pytest.raises(InputError, match="not written by pleo_stage"), claim(tmp_path, "nuclei", ["a.labels.tif"]):
        pass


def test_an_input_is_never_an_output(tmp_path):
    with claim(tmp_path, "cohort", ["a.csv"]):
        (tmp_path / "a.csv").write_text("ours")
    with (
        pytest.raises(InputError, match="also an input"),
        claim(tmp_path, "cohort", ["a.csv"], (), [tmp_path / "a.csv"]),
    ):
        pass


def test_a_copied_folder_is_still_ours(tmp_path):
    save_model(tmp_path / "a", "old")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    save_model(tmp_path / "b", "new")
    assert set(visible(tmp_path / "b").values()) == {"new"}


def test_the_folder_itself_is_never_replaced_and_the_users_files_stay(tmp_path):
    (tmp_path / "volume").mkdir()
    (link := tmp_path / "link").symlink_to(tmp_path / "volume")
    inode = (tmp_path / "volume").stat().st_ino
    save_model(link, "old")
    (link / "report/notes.txt").write_text("mine")
    save_model(link, "new")
    assert link.is_symlink()
    assert (tmp_path / "volume").stat().st_ino == inode
    assert visible(tmp_path / "volume") == {"model.json": "new", "report/curve.csv": "new", "report/notes.txt": "mine"}


def test_an_unforeseen_clash_loses_neither_file(tmp_path):
    (tmp_path / "report").mkdir()
    (tmp_path / "report/curve.csv").write_text("mine")
    save_model(tmp_path, "new")
    assert sorted(path.read_text() for path in tmp_path.rglob("curve.csv")) == ["mine", "new"]


def test_a_killed_run_leaves_the_old_result_and_no_litter_after_the_next(tmp_path):
    save_model(tmp_path, "old")
    script = f"""import os, pathlib
from pleo_stage.core.outputs import replacing
with replacing(pathlib.Path({str(tmp_path)!r}), "train") as scratch:
    (scratch / "model.json").write_text("half")
    os._exit(9)"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert set(visible(tmp_path).values()) == {"old"}
    assert list(tmp_path.rglob("*.partial"))
    save_model(tmp_path, "new")
    assert not list(tmp_path.rglob("*.partial"))


def test_a_second_run_waits_for_the_first(tmp_path):
    events = []

    def work():
        with claim(tmp_path, "nuclei", ["a.csv"]):
            events.append("in")
            time.sleep(0.2)
            events.append("out")

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert events == ["in", "out", "in", "out"]


def test_a_step_is_made_again_when_a_file_is_gone_or_a_slide_failed(tmp_path):
    calls = []

    def build(out):
        calls.append(out)
        (out / "table.csv").write_text("1")
        if len(calls) == 2:
            retry_next_time(out)

    cached(tmp_path / "step", build)
    (tmp_path / "step/table.csv").unlink()
    for _ in range(3):
        cached(tmp_path / "step", build)
    assert len(calls) == 3


def test_a_step_of_release_one_is_replaced_in_place(tmp_path):
    for name in (".key.json", "table.csv"):
        (tmp_path / name).write_text("{}")
    cached(tmp_path, lambda out: (out / "table.csv").write_text("new"))
    assert visible(tmp_path) == {"table.csv": "new"}
    assert not (tmp_path / ".pleo_stage/replaced").exists()


def test_large_files_are_told_apart_by_content_and_not_by_name_or_time(tmp_path):
    blank = bytes(20_000_000)
    (tmp_path / "a").write_bytes(blank)
    (tmp_path / "b").write_bytes(blank)
    (tmp_path / "c").write_bytes(blank[:9_000_000] + os.urandom(100_000) + blank[9_100_000:])
    a, b, c = (fingerprint([tmp_path / name]) for name in "abc")
    assert a == b != c


def test_a_search_skips_our_reports_and_circles_and_takes_a_string(tmp_path):
    for name in ("a.png", "report/chart.png", "mine/b.png"):
        slide(tmp_path / name, "")
    (tmp_path / "report.html").write_text('<meta name="generator" content="pleo_stage">')
    (tmp_path / "mine.html").write_text("<p>My page</p>")
    (tmp_path / "mine/again").symlink_to(tmp_path)
    assert [path.name for path in find_files(str(tmp_path), [".png"])] == ["a.png", "b.png"]
    assert as_paths(str(tmp_path)) == [tmp_path]
