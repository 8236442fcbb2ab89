"""Which of the files that the script has made stay."""

import os
import signal

import pytest

DOWNLOAD = "os.makedirs('data/raw'); Path('data/raw/x.npy').write_text('rows')\n"
DOWNLOADED = ["data", "data/raw", "data/raw/x.npy"]


@pytest.fixture
def project(kernel_project):
    """The rules are the same however the writes were seen."""
    return kernel_project


def new(project, code):
    before = project.state()
    project.run(code)
    after = project.state()
    assert {name: after.get(name) for name in before} == before and not project.leftovers()
    return sorted(after.keys() - before.keys())


def test_a_download_stays_and_a_checkpoint_does_not(project):
    project.write(**{"model.pt": "trained"})
    later = "train(); Path('model.pt').write_text(''); Path('data/raw/y').touch(); os.mkdir('out')"
    assert new(project, DOWNLOAD + later) == DOWNLOADED


def test_a_download_stays_when_the_script_is_killed(project):
    assert new(project, DOWNLOAD + "os.kill(os.getpid(), 9)") == DOWNLOADED


@pytest.mark.parametrize(
    "code",
    [
        "Path('out/vocab').write_text('new'); Path('out/merges').touch()",
        "Path('out/vocab').write_text('new'); os.mkdir('out/sub'); Path('out/sub/x').touch()",
        "Path('out/merges').touch(); train(); os.remove('out/vocab')",
        "shutil.rmtree('out'); os.makedirs('out/sub'); Path('out/sub/x').touch()",
        "os.rename('out', 'backup'); os.mkdir('out'); Path('out/x').touch()",
        "os.makedirs('split/a'); Path('split/list').touch(); os.rename('out/vocab', 'split/a/v')",
    ],
)
def test_a_folder_is_never_half_old_and_half_new(project, code):
    project.write(out__vocab="old")
    assert new(project, code) == []


def test_a_file_that_was_opened_but_not_changed_does_not_cost_the_download_beside_it(project):
    project.write(out__index="old")
    assert new(project, "open('out/index', 'r+').close(); Path('out/x').touch()") == ["out/x"]


def test_a_file_that_is_not_finished_goes_with_its_new_folder(project):
    code = """
import zipfile
os.mkdir('run'); Path('run/arguments').touch()
archive = zipfile.ZipFile('run/all.zip', 'w'); log = open('metrics.csv', 'w')
train()
"""
    assert new(project, DOWNLOAD + code) == DOWNLOADED


def test_prepared_data_stays_if_it_is_only_opened_for_writing(project):
    code = "rows = open('data/raw/x.npy', 'r+'); train(); open('data/raw/x.npy', 'r+')"
    assert new(project, DOWNLOAD + code) == DOWNLOADED


def test_prepared_data_goes_if_the_training_changes_it(project):
    assert new(project, DOWNLOAD + "train(); open('data/raw/x.npy', 'a').write('more')") == []


def test_no_lock_empty_folder_or_temporary_file_gets_in_the_next_runs_way(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    project.write(**{"helper.py": ""})
    code = """
    import tempfile
    sys.path.append(os.getcwd()); import helper
    os.makedirs("out/checkpoints"); Path("train.lock").touch()
    Path(tempfile.mkdtemp(), "x").touch()
    """
    assert new(project, code) == [] and not list(project.temp.iterdir())


def test_a_cache_keeps_its_download_when_its_locks_and_its_index_are_put_back(project):
    project.write(**{"cache__version": "1", "cache__hub__a.lock": "", "cache__hub__a": "old"})
    code = "os.remove('cache/hub/a.lock'); open('cache/version', 'w'); open('cache/hub/b', 'w')"
    assert new(project, code) == ["cache/hub/b"]


@pytest.mark.parametrize(
    "code",
    [
        "os.renames('data/raw/a', 'data/train/a'); Path('data/prepared').touch()",
        "os.rename('data/raw', 'data/train'); Path('data/prepared').touch()",
        "shutil.rmtree('data/raw'); os.mkdir('data/raw-2'); Path('data/raw-2/a').touch()",
    ],
)
def test_a_sign_that_old_files_were_rearranged_goes_when_they_are_put_back(project, code):
    project.write(data__raw__a="old", data__raw__b="old")
    assert new(project, code) == []


def test_ctrl_c_lets_the_script_remove_its_half_done_download(project):
    def own_group():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    code = f"{DOWNLOAD}try: pause('never')\nfinally: time.sleep(0.3); shutil.rmtree('data')"
    process = project.until_paused(code, before=own_group)
    os.killpg(process.pid, signal.SIGINT)
    assert project.finish(process).status == 130 and not project.state()


def test_a_script_can_copy_the_folder_that_holds_the_originals(project):
    project.home = project.path
    code = "train(); shutil.copytree('.', 'runs/code', ignore=shutil.ignore_patterns('runs'))"
    assert "no training was seen" in project.run(code).report["error"] and not project.state()
