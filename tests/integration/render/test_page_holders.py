"""The page's map of holders and its reasons, in a real Chromium and against the JSON."""

import json
import re

import pytest
from support import ROOT, memwhy_inline, wait_for_process
from support.pages import LINE, page_of, written_on_the_chart
from support.runs import snapshot_bytes
from support.synthetic import MIB, T, process, recording

from memwhy.diagnose.accounting.positions import readings_of
from memwhy.model.notes import Note
from memwhy.units import format_rate, format_size

pytestmark = pytest.mark.unreported

CORPUS = ROOT / "benchmarks" / "corpus"


@pytest.fixture
def report(show, tmp_path):
    def report(folder, *flags):
        done = memwhy_inline("report", folder, "--json", "--html", tmp_path / "out.html", *flags)
        return json.loads(done.stdout), show((tmp_path / "out.html").read_bytes())

    return report


def holder(page, name):
    return page.locator("#holders .icicle").get_by_role("button", name=name, exact=True)


def test_a_slow_leak_opens_with_its_holder_its_entries_and_its_line(report):
    found, page = report(CORPUS / "soak.flask-leaks" / "recording")
    leak = found["findings"][0]
    first, caller = leak["holders"][0], leak["sites"][0]["caller"]
    detail = page.inner_text(".holder-detail")
    assert page.inner_text("#holders [aria-pressed=true]") == "Now"
    assert detail.startswith(f"{first['path'][0]}  {format_size(first['retained_bytes'])},")
    assert f"gains {format_rate(leak['bytes_per_second'], found['duration_seconds'])}" in detail
    (entries,) = re.findall(r"entries\s*([\d,]+)", page.text_content(".history .u-legend"))
    assert first["entries"] <= int(entries.replace(",", "")) < 1.5 * first["entries"]
    assert f"with_flask.py:{caller['line']} in audit" in page.inner_text(".holder")
    assert "more" in holder(page, first["path"][0]).get_attribute("class")
    assert "more" not in holder(page, "with_flask.CATALOG").get_attribute("class")


def seconds_at(process, line):
    times = [each.time_s for each in readings_of(process) if each.site.caller.line == line]
    return times[-1] - times[0] if times else 0


def test_a_batch_job_has_the_jsons_holders_at_its_peak_and_its_stages(
    start, finish, script, report, tmp_path
):
    job = """
        import sys
        def main():
            table = b"t" * (150 << 20)
            sys.stdin.readline()
            index = b"i" * (50 << 20)
            sys.stdin.read()
        main()
    """
    supervisor, folder = start(*script(job)), tmp_path / "recording"
    wait_for_process(folder, lambda process: seconds_at(process, 4) > 1)
    print(file=supervisor.stdin, flush=True)
    wait_for_process(folder, lambda p: seconds_at(p, 6) > 1 and snapshot_bytes(p) > 200 * MIB)
    found, page = report(finish(supervisor).folder)
    assert page.inner_text("#holders [aria-pressed=true]") == "At the peak"
    bands = re.findall(r"job\.py:(\d)", written_on_the_chart(page))
    lasting = [str(each["caller"]["line"]) for each in found["stages"] if each["seconds"] > 0.5]
    assert {"4", "6"} <= set(lasting) <= set(bands)
    assert len(found["peak_holders"]) == 2
    whole = holder(page, "all holders").bounding_box()["width"]
    for each in found["peak_holders"]:
        button = holder(page, each["path"][0])
        button.click()
        share = (
            f"{each['bytes'] / found['peak_bytes']:.0%} of the {format_size(found['peak_bytes'])}"
        )
        assert f"{format_size(each['bytes'])}, {share} peak" in page.inner_text(".holder-detail")
        assert re.findall(r"job\.py:(\d)", page.inner_text(".holder")) == [
            str(each["made_at"]["line"])
        ]
        assert button.bounding_box()["width"] / whole == pytest.approx(
            each["bytes"] / (200 * MIB), abs=0.02
        )


def walked(*holders):
    return Note("holders", 58, {"began_ago_s": 8, "ended_ago_s": 1, "holders": list(holders)})


def test_a_growing_holder_too_small_to_draw_is_listed_and_its_name_stays_text(show):
    name = "</script><img src=x onerror=alert(1)>"
    large, small = (
        {"state": "kept", "path": [path], "retained_bytes": size, "bytes_per_second": rate}
        for path, size, rate in (("cache", 900 * MIB, MIB), (name, MIB, MIB))
    )
    job = process(1000 + 2 * T, {LINE: 2 * T}, cpu_ms=500 * T, notes=(walked(large, small),))
    page = show(page_of(recording(job)))
    page.click("#holders .unseen button")
    assert page.inner_text(".holder h3") == name
    assert page.locator("img").count() == 0


def test_the_floor_and_the_reasons_are_folded_and_are_those_of_explain(report):
    found, page = report(CORPUS / "slow.none" / "recording", "--explain")
    assert not page.locator("#reasons .fact >> nth=0").is_visible()
    page.click("#reasons summary")
    floor, *accounts = page.locator("#reasons .fact").all_inner_texts()
    rate = found["detection_floor_bytes_per_second"]
    assert format_rate(rate, found["duration_seconds"]) in floor
    assert len(accounts) == len(found["accounts"]) > 2
    for text, account in zip(accounts, found["accounts"], strict=True):
        assert text.startswith(format_size(account["bytes"]))
        assert account["rule"] in text
