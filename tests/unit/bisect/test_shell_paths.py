"""Paths into a checkout or an environment are rewritten to the copy, in any spelling."""

import pytest

from memwhy.bisect.isolation.shell_paths import with_copies


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{}/repo", "/C"),
        ("cd {}/repo/src && make", "cd /C/src && make"),
        ("cd {}//link/./src; ls", "cd /C/./src; ls"),
        ("cc -I{}/repo/include -L~/link", "cc -I/C/include -L/C"),
        ("A=x:{0}/link:{0}/repo/new", "A=x:/C:/C/new"),
        ('cd "$HOME"/repo ${{HOME}}/repo', 'cd "/C" /C'),
        ("thing @ file://{}/repo", "thing @ file:///C"),
        ("{}/deep/a.c", "/C/src/a.c"),
        ("{}/repo/.venv/bin/pip", "/E/bin/pip"),
        ("./.venv/bin/pip install ./src", "/E/bin/pip install ./src"),
        ("{0}/repo2 {0}/repo/../repo2 $PWD/src env", "{0}/repo2 {0}/repo/../repo2 $PWD/src env"),
    ],
)
def test_a_path_is_moved_however_it_is_spelled(tmp_path, monkeypatch, text, expected):
    repo = tmp_path / "repo"
    for folder in ("repo/src", "repo/.venv/bin", "repo2"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "link").symlink_to(repo)
    (tmp_path / "deep").symlink_to(repo / "src")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(repo)
    copies = {repo: tmp_path / "/C", repo / ".venv": tmp_path / "/E"}
    assert with_copies(text.format(tmp_path), copies, repo) == expected.format(tmp_path)
