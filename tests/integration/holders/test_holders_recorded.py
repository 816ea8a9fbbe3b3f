"""Holders reach the report through `run`, `watch` and `ps`, and users' data does not."""

import json
import signal
import subprocess
import sys

import pytest
from support import MEMWHY, PROGRAMS, after, memwhy, needs, report_of, wait_for_recording
from support.keepers import ROUND_S, SCRIPT, keeper, steady_work

from memwhy.diagnose.accounting.holders import walks_of
from memwhy.holder import Births
from memwhy.model.notes import notes_on
from memwhy.sources import read_recording

pytestmark = pytest.mark.unreported

LONG_ENOUGH_S = 13


def has_walks(recording):
    notes = [note for each in recording.processes.values() for note in each.notes]
    walks = [note for note in notes if note.topic == "holders"]
    return len(walks) > 1 and recording.duration_s > LONG_ENOUGH_S


@pytest.mark.reported
def test_run_names_the_holder_and_records_no_key_or_value(start, finish, tmp_path):
    supervisor = start(sys.executable, SCRIPT, "global_dict")
    with steady_work(supervisor.stdin):
        wait_for_recording(tmp_path / "recording", has_walks)
    run = finish(supervisor)
    [finding] = run.problems
    holder = finding["holders"][0]
    assert holder["path"] == ["registry", "value", "Request", ".body"]
    assert (holder["container_type"], holder["processes"]) == ("dict", finding["processes"])
    assert holder["entries_per_second"] == pytest.approx(200 / ROUND_S, rel=0.5)
    assert "Kept by" in run.stderr
    assert "bisect" not in run.stderr
    assert "hunter2" not in repr([each.notes for each in run.recording.processes.values()])
    assert "hunter2" not in json.dumps(run.report) + run.stderr


def has_lengths(recording):
    walks = [walk for each in recording.processes.values() for walk in walks_of(each)]
    return any(len(entries) > 2 for walk in walks for entries in walk.entries.values())


def test_a_slow_leak_is_counted_with_its_length_over_time(start, finish, tmp_path):
    supervisor = start(sys.executable, PROGRAMS / "slow_keepers.py", "plain")
    with steady_work(supervisor.stdin):
        wait_for_recording(tmp_path / "recording", has_lengths)
    [process] = finish(supervisor).recording.processes.values()
    walk = walks_of(process)[-1]
    assert [each.path[0] for each in walk.holders] == ["audit"]
    [entries] = walk.entries.values()
    assert entries.entries.low[-1] > entries.entries.low[0]
    assert not entries.removed.peak


AGING = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
void *ring[40], *volatile latest;
int main(void) {
    for (int n = 0; getchar() != EOF;)
        for (int turn = 0; turn < 10; turn++, n++) {
            latest = memset(malloc(100000), 1, 100000);
            free(ring[n % 40]), ring[n % 40] = memset(malloc(100000), 1, 100000);
        }
}
"""


def test_ages_tell_a_leak_from_a_full_cache_in_native_code(start, finish, tmp_path):
    def births_in(recording):
        notes = [note for each in recording.processes.values() for note in each.notes]
        return [*notes_on(notes, "ages", Births)]

    (tmp_path / "aging.c").write_text(AGING)
    subprocess.run(["cc", "-g", "-o", tmp_path / "aging", tmp_path / "aging.c"], check=True)
    supervisor = start(tmp_path / "aging")
    with steady_work(supervisor.stdin):
        wait_for_recording(tmp_path / "recording", births_in)
    note = births_in(finish(supervisor).recording)[0]
    born = dict(zip((each.place.line for each in note.sites), note.body.born_bytes, strict=True))
    leak, cache = born[9], born[10]
    assert (sum(map(bool, leak)) >= 6, any(cache[:4]), any(cache[4:])) == (True, False, True)


def test_watch_gives_a_bounded_container_its_ceiling(tmp_path):
    with keeper(sys.executable, SCRIPT, "large_deque") as job:
        job.leak()
        command = [MEMWHY, "watch", "-o", tmp_path / "out", str(job.pid)]
        watcher = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        with steady_work(job.process.stdin):
            wait_for_recording(tmp_path / "out", has_walks)
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait() == 0
    report = report_of(tmp_path / "out")
    finding = report["findings"][0]
    assert (report["verdict"], finding["kind"]) == ("healthy", "filling-reserve")
    assert (finding["holders"][0]["path"][0], finding["holders"][0]["capacity"]) == (
        "replay",
        10**5,
    )
    assert finding["ceiling_bytes"] == pytest.approx(10**5 * 3600, rel=0.3)
    [process] = read_recording([str(tmp_path / "out")]).processes.values()
    assert "hunter2" not in repr(process.notes)


def test_ps_counts_each_block_once_in_a_process_with_a_root_of_its_own(tmp_path):
    """The job's folder exists only among its own mounts, as in a container."""
    inside = tmp_path / "inside"
    inside.mkdir()
    within = after(f"mount -t tmpfs none {inside}; cp {SCRIPT} {inside}", "--mount")
    with keeper(*within, sys.executable, inside / SCRIPT.name, "class_attribute") as job:
        for _ in range(20):
            job.leak()
        text = memwhy("ps", "--holders", job.pid).stdout
        [found] = json.loads(memwhy("ps", "--holders", "--json", job.pid).stdout)["processes"]
    first = found["holders"][0]
    assert (first["path"][0], first["entries"]) == ("Request.instances", 4000)
    assert first["retained_bytes"] == pytest.approx(4000 * 3450, rel=0.1)
    parts = sum(each["retained_bytes"] for each in found["holders"])
    assert parts + found["other_bytes"] + found["unplaced_bytes"] == found["live_bytes"]
    assert {each["name"]: each["count"] for each in found["types"]}["Request"] == 4000
    assert "Request.instances" in text


def test_a_refusal_gives_the_remedy_that_fits():
    needs("setpriv", root=True)
    with keeper("setpriv", "--reuid", 65534, "cat") as job:
        job.leak()
        powerless = ["setpriv", "--bounding-set", "-sys_ptrace", "--inh-caps", "-sys_ptrace"]
        command = [*powerless, MEMWHY, "ps", "--holders", str(job.pid)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "--cap-add SYS_PTRACE" in result.stderr
    assert "securityContext" in result.stderr
