import errno
from concurrent.futures import ThreadPoolExecutor

import pytest

from jbc.errors import InputError
from jbc.runs.directory import choose_run_directory, open_run, require_finished
from jbc.runs.resume_hint import format_resume_hint
from tests.assertions import raises_input_error


def list_entries(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))


@pytest.mark.parametrize("resume", [False, True])
def test_input_error_deletes_run_only_before_first_step(resume, tmp_path):
    with pytest.raises(InputError), open_run(tmp_path / "early", {}, resume):
        raise InputError("Invalid option.")
    assert not (tmp_path / "early").exists()

    with pytest.raises(InputError), open_run(tmp_path / "late", {}, resume) as run:
        run.step_store.get_or_compute("fold-1", lambda: [1.5])
        raise InputError("Invalid option.")
    with open_run(choose_run_directory(tmp_path / "late", "train", True), {}, True) as run:
        assert run.step_store.get_or_compute("fold-1", list) == [1.5]


def test_open_run_rejects_second_writer(tmp_path):
    first, second = (choose_run_directory(tmp_path / "run", "train", False) for _ in range(2))
    with open_run(first, {}, False) as run:
        run.step_store.get_or_compute("fold-1", list)
        before = list_entries(first)
        with raises_input_error("run_locked", second), open_run(second, {}, True):
            pass
        with raises_input_error("unfinished_run_exists", "--resume"), open_run(second, {}, False):
            pass
        assert list_entries(first) == before
    with raises_input_error("output_exists", "--out"), open_run(second, {}, False):
        pass


def test_default_run_names_are_unique_within_one_second():
    assert len({choose_run_directory(None, "train", False) for _ in range(5)}) == 5


def test_resume_leaves_finished_run_unchanged(tmp_path):
    path = tmp_path / "run"
    with open_run(path, {"seed": 1}, True) as run:
        assert not run.is_finished
        (path / "report.html").touch()
    # Simulate a process that is killed immediately after the final rename.
    (path / "unfinished").mkdir()
    assert require_finished(path, "report.html") == path
    with raises_input_error("run_identity_mismatch", "seed"), open_run(path, {"seed": 2}, True):
        pass
    with open_run(choose_run_directory(path, "train", True), {"seed": 1}, True) as run:
        assert run.is_finished
    assert list_entries(path) == ["identity.json", "report.html"]


@pytest.mark.parametrize("file", ["thesis.tex", "unfinished/thesis.tex", "identity.json"])
def test_resume_rejects_unrelated_directory(file, tmp_path):
    (tmp_path / "unfinished").mkdir()
    (tmp_path / file).write_text("precious")
    before = list_entries(tmp_path)
    with pytest.raises(InputError), open_run(tmp_path, {}, True):
        pass
    assert list_entries(tmp_path) == before


def test_step_store_is_thread_safe_and_recomputes_damaged_step(tmp_path):
    with open_run(tmp_path / "run", {}, False) as run, ThreadPoolExecutor(4) as pool:
        steps = pool.map(
            lambda k: run.step_store.get_or_compute(f"fold-{k}", lambda: [k] * 999), range(20)
        )
        assert list(steps) == [[k] * 999 for k in range(20)]
        (run.path / "unfinished/step-fold-3.json").write_text("[3, 3")
        assert run.step_store.get_or_compute("fold-3", lambda: "recomputed") == "recomputed"


def test_resume_hint_names_outermost_run(tmp_path):
    outer = tmp_path / "ablation"
    with (
        pytest.raises(OSError, match="No space") as caught,
        open_run(outer, {}, False),
        open_run(outer / "variant", {}, False),
    ):
        raise OSError(errno.ENOSPC, "No space left on device")
    (note,) = caught.value.__notes__
    assert f"--out {outer} --resume" in note
    assert not format_resume_hint()


def test_interrupted_non_resumable_run_is_deleted(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_run(tmp_path / "evaluation", {}, None) as run:
        (run.path / "report.html").touch()
        raise KeyboardInterrupt
    assert not list_entries(tmp_path)
