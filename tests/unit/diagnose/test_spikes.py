"""The report's text for a spike, for a rise that is over, and for the sizes of blocks."""

from dataclasses import replace

import numpy as np
import pytest
from support import ROOT
from support.synthetic import MIB, T, process, recording, site

from memwhy.diagnose import diagnose
from memwhy.model.recording import Peak
from memwhy.render.description import describe
from memwhy.render.terminal import plain_text
from memwhy.sources import load

MODEL, LEAKED, EXPORT = site(3), site(7), site(9, function="export")


def text_of(found):
    return " ".join(plain_text(describe(diagnose(found), found).sections()).split())


def bump(times, middle_s, size):
    """Return a spike of `size` that takes 0.6 s to rise, and lasts 2 s around `middle_s`."""
    return np.interp(times - middle_s, (-1.6, -1, 1, 1.01), (0, size, size, 0))


@pytest.mark.parametrize("length_s", [12, 20, 60])
def test_one_spike_gets_one_note_against_the_usual_size(length_s):
    times = np.linspace(0, length_s, 301)
    spike = bump(times, length_s / 2, 421)
    job = process(49 + spike, {MODEL: 40, EXPORT: spike}, times=times)
    (note,) = diagnose(recording(job)).findings
    assert note.summary == "job briefly took 470 MiB, against 49 MiB otherwise."
    assert [(each.caller.line, each.bytes) for each in note.sites] == [(9, 421 * MIB)]


def test_a_last_stage_is_no_spike():
    stage = 200 * ((T > 57) & (T < 59.7))
    findings = diagnose(recording(process(100 + stage, {EXPORT: stage}))).findings
    assert "spike" not in [each.kind for each in findings]


@pytest.mark.parametrize(("size", "middle_s"), [(600, 35), (600, 55), (90, 45)])
def test_a_leak_with_a_passing_spike(size, middle_s):
    sites = {LEAKED: 3 * T, EXPORT: bump(T, middle_s, size)}
    text = text_of(recording(process(20 + sum(sites.values()), sites, cpu_ms=500 * T)))
    assert "job 20 MiB ▁▂▃▄▅▆▇█ 200 MiB" in text
    assert f"job.py:9 in export line 9 {size} MiB" in text


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_cure_speaks_of_a_line_only_if_it_has_one(is_traced):
    filled = 200 * (T / 20).clip(max=1)
    (note,) = diagnose(
        recording(process(20 + filled, {MODEL: filled} if is_traced else None))
    ).findings
    cure = " To use less, keep less of what job.py:3 makes." if is_traced else ""
    assert note.advice == f"That rise is over.{cure}"


def test_a_cache_and_a_spike_of_one_size_are_no_copies():
    small, large = replace(MODEL, block_bytes=1000), replace(EXPORT, block_bytes=100_000)
    spike = bump(T, 30, 100)
    (note,) = diagnose(recording(process(110 + spike, {small: 100, large: spike}))).findings
    assert "copies" not in note.summary


@pytest.mark.parametrize(("other_bytes", "words"), [(MIB, "1 MiB each"), (4096, "several sizes")])
def test_stacks_of_one_line_with_blocks_of_two_sizes(other_bytes, words):
    sites = {replace(MODEL, block_bytes=MIB): 60, replace(MODEL, block_bytes=other_bytes): 40}
    assert f"100 MiB blocks of {words}" in text_of(recording(process(110, sites)))


def test_one_stack_with_large_blocks_of_three_sizes():
    text = text_of(load([str(ROOT / "benchmarks/corpus/batch-stages.usual/recording")]))
    assert "360 MiB numpy arrays of several sizes" in text


def test_a_peak_in_pythons_shutdown_keeps_the_lines_that_made_it():
    peak = Peak(60, 101 * MIB, {MODEL: 10 * MIB})
    job = process(100, {MODEL: 90}, peaks=(peak,), peak_rss_bytes=101 * MIB, shutdown_s=59.9)
    assert diagnose(recording(job)).peak_sites[0].bytes == 90 * MIB
