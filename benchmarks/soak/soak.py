"""Run services under memwhy with alerts on, all at once, and grade what it says meanwhile.

    soak.py                           # all of services.json, for ten minutes
    soak.py --for 3600 flask redis    # some of them, for an hour

Each web service has a catalog of 40 to 100 MB, a bounded cache that fills, and occasional reports
of up to 60 MB. What must hold:

    every service   its verdict changes at most three times, and its metrics agree with its report
    healthy         no page or rule fires, no problem lasts over a minute, and it ends healthy
    leaking         never healthy with a detection floor below the true rate
    with a holder   that holder comes first from 120 s on, and no page names another, or it twice

It needs `prometheus` and the services' programs. PostgreSQL needs root, to run as another user.
"""

import argparse
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from prometheus import scraping

Json = dict[str, Any]

HERE = Path(__file__).resolve().parent
ACCURACY = runpy.run_path(str(HERE.parent / "accuracy.py"))
EARLY_S, EARLY_EVERY_S, EVERY_S = 240, 15, 30
MOST_CHANGES, LONGEST_FALSE_S = 3, 60
HOUR_S = 3600


@dataclass(frozen=True)
class Service:
    name: str
    command: str
    load: str = "python load.py"
    watch: bool = False
    leak_mb_an_hour: float = 0
    holder: str | None = None
    named_by_s: float = 120

    def script(self, memwhy: str, length_s: int) -> str:
        flags = f"-o recording --for {length_s}s --limit 1G --metrics m.prom"
        flags += " --on-problem 'cat >page-$$'"
        load = f"timeout {length_s + 10} {self.load} {length_s + 10} &"
        if self.watch:
            watch = f"sleep 10; {memwhy} watch {flags} $server; kill $server"
            return f"{self.command} & server=$!; {load} {watch}; wait"
        return f"{load} {memwhy} run {flags} -- {self.command}; wait"


class Look(NamedTuple):
    time_s: float
    verdict: str
    floor: float | None
    holder: str  # the first that the report names
    metrics_verdict: str | None = None


@dataclass
class Result:
    service: Service
    looks: list[Look]
    pages: list[Look]
    alerts: list[str] | None = None  # the rules that fired, if Prometheus had its metrics

    @property
    def named_s(self) -> float | None:
        """From when on its holder came first."""
        wanted = self.service.holder
        named = [*takewhile(lambda look: wanted and wanted in look.holder, self.looks[::-1])]
        return named[-1].time_s if named else None


def look_at(report: Json) -> Look:
    paths = (holder["path"] for finding in report["findings"] for holder in finding["holders"])
    floor = report["detection_floor_bytes_per_second"]
    return Look(report["duration_seconds"], report["verdict"], floor, " > ".join(next(paths, [])))


def looks_at(memwhy: str, job: subprocess.Popen[bytes], folder: Path) -> Iterator[Look]:
    started = time.monotonic()
    while job.poll() is None:
        time.sleep(EARLY_EVERY_S if time.monotonic() - started < EARLY_S else EVERY_S)
        command = [memwhy, "report", "--json", folder / "recording"]
        shown = subprocess.run(command, capture_output=True, check=False)
        if not shown.returncode:
            metric = re.search(r'verdict="(\w+)"} 1', (folder / "m.prom").read_text())
            yield look_at(json.loads(shown.stdout))._replace(metrics_verdict=metric and metric[1])


def soak(args: argparse.Namespace, case: Json, service: Service, folder: Path) -> Result:
    run = ACCURACY["Run"](HERE, service.name, "", {}, install=case["install"], setup=case["setup"])
    prefix = ACCURACY["build_environment"](run)
    env = ACCURACY["activated"](run, prefix) | {"PREFIX": str(prefix)}
    env |= {"LEAK": "1"} if service.leak_mb_an_hour else {}
    shutil.copytree(HERE, folder)
    script = service.script(shlex.quote(args.memwhy), args.length_s)
    with (folder / "output.txt").open("w") as output:
        job = subprocess.Popen(
            [ACCURACY["OFFLINE"], "sh", "-c", script],
            cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output,
        )  # fmt: skip
    looks = list(looks_at(args.memwhy, job, folder))
    pages = sorted(look_at(json.loads(page.read_text())) for page in folder.glob("page-*"))
    if args.keep:
        ignored = shutil.ignore_patterns("db")
        shutil.copytree(folder, args.keep / service.name, ignore=ignored, dirs_exist_ok=True)
    return Result(service, looks, pages)


def soak_all(args: argparse.Namespace, case: Json, scratch: Path) -> list[Result]:
    services = {x: Service(x, **case["services"][x]) for x in args.services or case["services"]}
    with scraping(scratch, services) as query, ThreadPoolExecutor(len(services)) as pool:
        results = [*pool.map(lambda x: soak(args, case, services[x], scratch / x), services)]
        fired = query('max_over_time(ALERTS{alertstate="firing"}[1w])')
        scraped = {each["job"] for each in query("max_over_time(memwhy_memory_bytes[1w])")}
    for result in (each for each in results if each.service.name in scraped):
        result.alerts = [x["alertname"] for x in fired if x["job"] == result.service.name]
    return results


def false_pages(result: Result) -> list[Look]:
    """A leak has one true page, which names its holder if that can be known."""
    service = result.service
    true = [
        x for x in result.pages if service.leak_mb_an_hour and (service.holder or "") in x.holder
    ]
    return [page for page in result.pages if page not in true[:1]]


def faults(result: Result, length_s: int) -> Iterator[str]:
    service, looks = result.service, result.looks
    if not looks or looks[-1].time_s < length_s - 2 * EVERY_S:
        yield "the recording is short"
        return
    runs = [[*group] for _, group in groupby(looks, lambda look: look.verdict)]
    if len(runs) - 1 > MOST_CHANGES:
        yield f"the verdict changed {len(runs) - 1} times"
    # The metrics are up to one pause older than the report.
    if any(a.verdict == b.verdict != b.metrics_verdict for a, b in pairwise(looks[1:])):
        story = "".join((look.metrics_verdict or "-")[0] for look in looks)
        yield f"the metrics say {story}"
    yield from (f"a false page at {page.time_s:.0f} s" for page in false_pages(result))
    if result.alerts is None:
        yield "Prometheus could not scrape it"
    if not service.leak_mb_an_hour:
        yield from (f"the rule {name} fired" for name in result.alerts or ())
        problems = (run for run in runs if run[0].verdict == "problem")
        if any(run[-1].time_s - run[0].time_s > LONGEST_FALSE_S for run in problems):
            yield "a problem for over a minute"
        if looks[-1].verdict != "healthy":
            yield f"ends {looks[-1].verdict}"
        return
    rate = service.leak_mb_an_hour * 1e6 / HOUR_S
    if denials := sum(x.verdict == "healthy" and (x.floor or 0) < rate for x in looks):
        yield f"{denials} of {len(looks)} reports deny the leak"
    if service.holder and (result.named_s or length_s) > service.named_by_s + EARLY_EVERY_S:
        yield f"{service.holder} is not first from {service.named_by_s} s on"


def told(result: Result) -> str:
    story = "".join(look.verdict[0] for look in result.looks)
    named = f", named at {result.named_s:.0f} s" if result.named_s else ""
    paged = "".join(f", paged at {page.time_s:.0f} s" for page in result.pages)
    fired = "".join(f", {name} fired" for name in result.alerts or ())
    return f"{result.service.name} {story}{named}{paged}{fired}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("services", nargs="*")
    parser.add_argument("--memwhy", default=str(Path(sys.executable).with_name("memwhy")))
    parser.add_argument("--for", dest="length_s", type=int, default=600, metavar="SECONDS")
    parser.add_argument("--keep", type=Path, help="copy recordings and output here")
    args = parser.parse_args()
    case = json.loads((HERE / "services.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)  # for the servers that run as another user
        results = soak_all(args, case, Path(scratch))
    wrong = [list(faults(result, args.length_s)) for result in results]
    for result, found in zip(results, wrong, strict=True):
        print(f"FAIL {told(result)}: {'; '.join(found)}" if found else f"ok   {told(result)}")
    count = sum(len(false_pages(result)) for result in results)
    hours = sum(result.looks[-1].time_s for result in results if result.looks) / HOUR_S
    print(f"{sum(not found for found in wrong)} of {len(results)} services right")
    print(f"{count} false pages in {hours:.1f} service-hours: {count / (hours or 1):.2f} an hour")
    return any(wrong)


if __name__ == "__main__":
    sys.exit(main())
