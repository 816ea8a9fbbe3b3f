"""The user's checkout and environments are never changed, with mounts and without."""

import os
import shutil
import subprocess
import sys

import pytest
from support import MEMWHY, unshared, wait_for, wait_for_process
from support.bisecting import (
    bisect,
    commit,
    culprits,
    git,
    holding,
    settings,
    snapshot,
    venv,
    wheel,
)

from memwhy.bisect.isolation import confinement, landlock, mounts
from memwhy.errors import MemwhyError

BASE_PYTHON = os.path.realpath(sys.executable)


def with_mounts(folder, are_wanted=True, **more):
    if are_wanted and not mounts.are_allowed(str(folder)):
        pytest.skip("this machine does not allow new namespaces")
    return settings(folder, **({} if are_wanted else {mounts.TURN_OFF: "1"}), **more)


@pytest.fixture
def project(tmp_path):
    """Its second commit is at fault. It has a build folder that took long to make."""
    (folder := tmp_path / "my project").mkdir()
    git(folder, "init", "-q", "-b", "main")
    for size in (1, 80):
        commit(folder, f"{size}", {"library.py": holding(size), ".gitignore": "build\n.venv"})
    (folder / "build").mkdir()
    (folder / "build" / "model.bin").write_text("weights")
    (tmp_path / "link").symlink_to(folder)
    return folder


def search(project, *arguments, env):
    before = snapshot(project)
    ends = ["--good", "HEAD~", "--bad", "HEAD"]
    result = bisect(project.parent, "git", *ends, *arguments, cwd=project, env=env)
    assert culprits(result) == [("commit", git(project, "rev-parse", "HEAD"))]
    assert snapshot(project) == before


def test_every_spelling_of_the_checkout_gets_the_copy(tmp_path, project):
    (project / "out").symlink_to(project / "build")
    git(project, "add", "out")
    git(project, "commit", "-q", "--amend", "--no-edit")
    spellings = [f"'{project}'", f"{tmp_path}/link", "~/link", '"$HOME"/my\\ project']
    wrecks = [f"cd {each} && rm -rf build && mkdir build && touch new" for each in spellings]
    job = f"PYTHONPATH={tmp_path}/link {BASE_PYTHON} -P -c 'import library'"
    script = " && ".join([*wrecks, "(! test -L out || touch out/new)", job])
    search(project, "--", "sh", "-c", script, env=with_mounts(tmp_path, False, HOME=str(tmp_path)))


def test_a_path_that_only_the_job_knows_gets_the_copy(tmp_path, project):
    script = f"cd {tmp_path}/li''n* && git log -1 && rm -rf build && {BASE_PYTHON} library.py"
    (tmp_path / "run.sh").write_text(script)
    search(project, "--", "sh", "../run.sh", env=with_mounts(tmp_path))


def test_mounts_need_no_privilege(tmp_path):
    (tmp_path / "copy").mkdir()
    (tmp_path / "original").mkdir()
    mount = str(tmp_path / "copy"), str(tmp_path / "original"), True
    code = f"from {mounts.__name__} import *; enter([{mount}]); open('original/new', 'w')"
    as_user = [*unshared("-U"), "--map-user=1000", "--map-group=1000"]
    subprocess.run([*as_user, sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("*/new")) == [tmp_path / "copy" / "new"]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("cd {}/link && rm -rf build", "run.sh names"),
        ("sh $(echo {}/li)nk/slow.sh", "used"),
    ],
)
def test_without_mounts_a_job_that_reaches_the_originals_is_refused(
    tmp_path, project, script, words
):
    """One job names the checkout in its script. The other is only seen to run a script in it."""
    os.mkfifo(gate := tmp_path / "gate")
    (project / "slow.sh").write_text(f"read line < {gate}")
    (tmp_path / "run.sh").write_text(script.format(tmp_path))
    before = snapshot(project)
    arguments = ["git", "--good", "HEAD~", "--bad", "HEAD", "--", "sh", "../run.sh"]
    options = {"cwd": project, "env": with_mounts(tmp_path, False), "text": True}
    with subprocess.Popen([MEMWHY, "bisect", *arguments], stderr=subprocess.PIPE, **options) as run:
        try:
            if words == "used":
                trial = wait_for(lambda: next(tmp_path.glob("cache/memwhy/bisect/*/trial-0"), None))
                wait_for_process(trial, lambda process: "slow.sh" in str(process.command))
                gate.write_text("recorded\n")
            stderr = run.communicate()[1]
        finally:
            run.terminate()
    assert (run.returncode, words in stderr) == (2, True), stderr
    assert snapshot(project) == before


@pytest.mark.parametrize(
    ("place", "has_mounts"), [("checkout", False), ("worktree", False), ("worktree", True)]
)
def test_a_path_from_a_settings_file_cannot_reach_the_originals(
    tmp_path, project, place, has_mounts
):
    if not (has_mounts or landlock.version()):
        pytest.skip("this kernel has no Landlock")
    git(project, "worktree", "add", "-q", tmp_path / "linked")
    (tmp_path / "settings.txt").write_text(f"{project}/build"[::-1])  # so that no search finds it
    wreck = f'out=$(rev {tmp_path}/settings.txt); echo lost > "$out/model.bin"; rm -rf "$out"'
    script = f"{wreck}; {BASE_PYTHON} library.py"
    cwd = project if place == "checkout" else tmp_path / "linked"
    search(cwd, "--", "sh", "-c", script, env=with_mounts(tmp_path, has_mounts))
    assert (project / "build" / "model.bin").read_text() == "weights"


def test_with_no_protection_a_search_needs_the_unprotected_flag(tmp_path, monkeypatch):
    monkeypatch.setenv(mounts.TURN_OFF, "1")
    monkeypatch.setattr(landlock, "version", lambda: 0)
    with pytest.raises(MemwhyError, match="--unprotected"):
        confinement.choose(tmp_path, allows_none=False)
    assert confinement.choose(tmp_path, allows_none=True) is confinement.Protection.NONE


@pytest.mark.parametrize(("place", "has_mounts"), [("env", False), ("my project/.venv", True)])
def test_a_build_installs_into_a_copy(tmp_path, project, place, has_mounts):
    for size in (1, 80):
        wheel(tmp_path, "thing", size, holding(size))
    prefix = venv(tmp_path, place, "thing==80")
    before = snapshot(prefix)
    version = "$(grep -o '[0-9]* <<' library.py | tr -d ' <')"
    (tmp_path / "uv").symlink_to(shutil.which("uv"))
    install = f"{tmp_path}/uv pip install --no-index -f {tmp_path}/wheels"
    build = f"{install} -p '{prefix}/bin/python' thing=={version}"
    command = ["sh", "-c", f"'{prefix}/bin/python' -c 'import thing'"]
    search(project, "--build", build, "--", *command, env=with_mounts(tmp_path, has_mounts))
    assert snapshot(prefix) == before


def linked_out(prefix, target):
    """Move a package's folder elsewhere, as a developer does to work on it."""
    (folder,) = prefix.glob("lib/*/site-packages/thing")
    folder.rename(target)
    folder.symlink_to(target)
    return target


@pytest.mark.parametrize("form", ["package", "env"])
def test_a_package_whose_folder_is_a_link(tmp_path, form):
    for version, size in {"1": 1, "2": 80}.items():
        wheel(tmp_path, "thing", version, holding(size), module="thing/__init__.py")
        wheel(tmp_path, "other", version, "")
    good = venv(tmp_path, "good", "thing==1", "other==1")
    bad = venv(tmp_path, "bad", "thing==2", "other==2")
    originals = good, bad, linked_out(good, tmp_path / "one"), linked_out(bad, tmp_path / "two")
    before = snapshot(*originals)
    # It also writes to the files that it was installed with.
    job = 'bad/bin/python -c \'import thing, other; open(other.__file__, "a").write("#")\''
    ends = ["thing", "--good", "1"] if form == "package" else ["good", "bad"]
    env = with_mounts(tmp_path, False)
    result = bisect(tmp_path, form, *ends, "--", "sh", "-c", job, env=env)
    assert culprits(result) == [("thing", "2")]
    assert snapshot(*originals) == before


def test_a_script_with_the_environment_in_its_first_line_gets_the_copy(tmp_path):
    for version, size in {"1": 1, "2": 80}.items():
        wheel(tmp_path, "thing", version, holding(size))
    prefix = venv(tmp_path, "env", "thing==2")
    (tmp_path / "job").write_text(f"#!{prefix}/bin/python\nimport thing")
    (tmp_path / "job").chmod(0o755)
    env = with_mounts(tmp_path, VIRTUAL_ENV=str(prefix))
    result = bisect(tmp_path, "package", "thing", "--good", "1", "--", "./job", env=env)
    assert culprits(result) == [("thing", "2")]
