"""Each mistake gets one line with the cause and the way out."""

import pytest
from support import memwhy

from memwhy.units import parse_size, parse_time


def assert_refused(result, status, *words):
    assert result.returncode == status
    assert result.stderr.startswith("memwhy: ")
    assert result.stderr.count("\n") == 1
    assert all(word in result.stderr for word in words), result.stderr


def test_command_not_found(tmp_path):
    assert_refused(memwhy("run", "--", "no-such-job", cwd=tmp_path), 127, "no-such-job", "PATH")
    assert not list(tmp_path.iterdir())


def test_command_not_executable(tmp_path):
    (tmp_path / "job").write_text("#!/bin/sh\n")
    assert_refused(memwhy("run", "--", "./job", cwd=tmp_path), 126, "chmod +x")
    assert_refused(memwhy("run", "--", tmp_path, cwd=tmp_path), 126, "Permission denied")


def test_script_saved_with_windows_line_endings(tmp_path):
    (tmp_path / "job").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    (tmp_path / "job").chmod(0o755)
    assert_refused(memwhy("run", "--", "./job", cwd=tmp_path), 127, "line endings")


@pytest.mark.parametrize("folder", ["/proc/recording", "file", "file/below", ""])
def test_unwritable_folder_is_refused_before_the_job_starts(tmp_path, folder):
    (tmp_path / "file").write_text("mine")
    assert_refused(memwhy("run", "-o", folder, "--", "touch", "ran", cwd=tmp_path), 125, "-o")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run"], "no command"),
        (["run", "--for", "soon", "--", "true"], "90s"),
        (["run", "--limit", "2,5G", "--", "true"], "2GiB"),
        (["run", "--max-size", "10K", "--", "true"], "64K"),
        (["watch", "--max-size", "10K", "1"], "64K"),
        (["run", "--trace", "--", "true"], "--trace"),
        (["report"], "SOURCE"),
        (["report", "missing"], "does not exist"),
        (["report", "."], "not a recording"),
    ],
)
def test_bad_use(tmp_path, arguments, words):
    assert_refused(memwhy(*arguments, cwd=tmp_path), 2, words)


def test_a_folder_of_other_logs_is_no_recording(tmp_path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "a" / "b" / "log").write_text("started\n")
    assert_refused(memwhy("report", tmp_path), 2, "not a recording")


def test_newer_format(record):
    run = record("true")
    log = next(run.folder.glob("*/*/log"))
    log.write_bytes(log.read_bytes().replace(b"recording 1\n", b"recording 2\n", 1))
    assert_refused(memwhy("report", run.folder), 2, "format 2", "Upgrade")


def test_a_second_run_leaves_the_first_untouched(record):
    first = record("sh", "-c", "exit 1")
    files = {path: path.read_bytes() for path in first.folder.rglob("*") if path.is_file()}
    second = record("sh", "-c", "exit 2")
    assert {path: path.read_bytes() for path in files} == files
    assert second.report["command"][-1] == "exit 2"
    assert "run-1" in memwhy("report", second.folder).stdout
    assert "exit 1" in memwhy("report", "--json", second.folder / "run-1").stdout


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("2G", 2 << 30), ("2GiB", 2 << 30), ("2GB", 2 * 10**9), (" 1.5 gi", 3 << 29), ("512", 512)],
)
def test_sizes(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("5m", 300), ("2H", 7200), ("1.5", 1.5)]
)
def test_times(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-1G", "1e9", "G", "2X", "nan"])
def test_neither_a_size_nor_a_time(text):
    for parse in (parse_size, parse_time):
        with pytest.raises(ValueError, match="like"):
            parse(text)
