"""What the tests of the page share."""

from dataclasses import replace

from memwhy.diagnose import diagnose_job
from memwhy.diagnose.accounting.job import Job
from memwhy.model.sites import Frame, Site
from memwhy.render.page.report import report_page
from support import ROOT
from support.synthetic import T, process, site

LINE, OTHER = site(14, package="numpy", function="merge"), site(3, function="load")
RECORDINGS = ROOT / "tests" / "recordings"
EVALUATOR = Frame("PyEval", None, None, "libpython.so", 1, "interpreter")


def page_of(found, **finding):
    """The first finding gets the given fields."""
    report = diagnose_job(job := Job(found))
    if finding:
        report = replace(report, findings=(replace(report.findings[0], **finding),))
    return report_page(job, report)


def legend(page):
    cells = page.locator(".chart .u-series > *").all_text_contents()
    return dict(zip(cells[::2], cells[1::2], strict=True))


def hover(page, time_s):
    page.locator(".chart .u-over").scroll_into_view_if_needed()
    box = page.locator(".chart .u-over").bounding_box()
    across = page.evaluate("time => timelines[0].charts[0].plot.valToPos(time, 'x')", time_s)
    page.mouse.move(box["x"] + max(1, across), box["y"] + 50)
    page.wait_for_function("() => timelines[0].charts[0].plot.cursor.idx !== null")


def written_on_the_chart(page):
    return page.text_content(".chart canvas")


def ranks(count, odd):
    leaked = Site("block", (LINE.stack[0], EVALUATOR, LINE.stack[1]), block_bytes=4096)
    return [
        replace(
            process(
                100 + 2 * T * (n == odd),
                {leaked: 2 * T * (n == odd), OTHER: 90},
                label=f"rank {n}",
                group="ranks",
            ),
            pid=4000 + n,
        )
        for n in range(count)
    ]
