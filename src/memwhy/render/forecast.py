"""Describes the result of `memwhy forecast` as `parts`, ready to be drawn."""

from collections.abc import Iterator

from memwhy.model.forecast import Forecast, ForecastSite, Scale
from memwhy.model.report import ReportedSite
from memwhy.render.description.sites import leading, source_lines_of
from memwhy.render.parts import Headline, Paragraph, Section, SourceLines
from memwhy.units import MIB, format_size

SHOWN_SITES = 5
_POWERS: dict[float, str] = {1: "", 2: "the square of ", 3: "the cube of "}


def _law(site: ForecastSite, scale: Scale) -> str:
    """Return how the site scales, such as "grows with the square of the size (was 1 MiB and 4
    MiB)"."""
    measured = " and ".join(map(format_size, site.measured_bytes)).replace(
        " and ", ", ", len(site.measured_bytes) - 2
    )
    if not site.exponent:
        return f"stays as it is (was {measured})"
    if site.exponent < 0:
        return f"shrinks with the {scale} (was {measured})"
    power = _POWERS.get(site.exponent)
    law = f"the {scale} to the power {site.exponent:g}" if power is None else f"{power}the {scale}"
    return f"grows with {law} (was {measured})"


def _request(forecast: Forecast) -> Section:
    """Return the "Ask for" lines, with Slurm's options."""
    least, most = map(format_size, forecast.request_interval)
    text = f"{most} in all" if least == most else f"{least} to {most} in all"
    option = f"`--mem={forecast.request_bytes // MIB}M` on one host"
    if forecast.request_bytes < forecast.request_interval[1]:
        size = format_size(forecast.request_bytes)
        text = f"Record another run first. If the simplest law holds, {size} in all"
    lines: Section = [Paragraph(f"{text}: {option}.", label="Ask for")]
    if rank_bytes := forecast.request_per_rank_bytes:
        option = f"`--mem-per-cpu={rank_bytes // MIB}M`"
        text = f"The largest rank needs {format_size(rank_bytes)}: {option}."
        lines.append(Paragraph(text, label=" "))
    return lines


def forecast_sections(forecast: Forecast) -> Iterator[Section]:
    """Yield the forecast, the lines that make it up, the request, and the runs that it rests on."""

    def law(site: ReportedSite) -> str:
        assert isinstance(site, ForecastSite)
        return _law(site, forecast.scale)

    yield [Headline("FORECAST", "blue", forecast.summary)]
    if places := source_lines_of(leading(forecast.sites, SHOWN_SITES), what=law):
        rest = f"No large line holds the other {format_size(forecast.other_bytes)}."
        yield [SourceLines("Lines", places, rest)]
    cache = "A framework's cache is left out: leave some room for it."
    yield [Paragraph(cache)] if forecast.memory == "gpu" else _request(forecast)
    runs = ", ".join(f"{format_size(run.peak_bytes)} at {run.value:g}" for run in forecast.runs)
    caveat = "A phase that was not the peak in any of them may become it."
    yield [Paragraph(f"Inferred from peaks of {runs}. {caveat}", 0, "dim")]
