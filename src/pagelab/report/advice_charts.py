"""The evidence for a piece of advice, as bar charts for its HTML page."""

from collections.abc import Iterator

from pagelab.advice import Advice, ServerEvidence
from pagelab.base.units import format_size, short_size
from pagelab.forecast import WalForecast
from pagelab.lab import Run
from pagelab.report.runs.html import Bar, BarChart
from pagelab.report.runs.wording import change_and_interval


def advice_charts(advice: Advice) -> Iterator[BarChart]:
    if advice.run:
        yield from _measured(advice.run)
    if advice.server:
        yield from _watched(advice.server)
    if advice.wal:
        yield _forecast(advice.wal)
    if advice.sizes:
        bars = [
            Bar(
                short_size(each.block_size),
                each.total_bytes,
                "does not fit" if each.blockers else format_size(each.total_bytes),
                "unsure" if each.blockers else "same",
            )
            for each in advice.sizes
        ]
        yield BarChart.of("The data after a conversion", bars)


def _measured(run: Run) -> Iterator[BarChart]:
    for label in dict.fromkeys(result.measured_label for result in run.results):
        results = [result for result in run.results if result.measured_label == label]
        bars = [Bar(results[0].baseline, 100, "as it is")]
        bars += [
            Bar(
                each.variant,
                min(100 + each.change_percent, 1000),
                "{} ({})".format(*change_and_interval(each)),
                each.tone,
            )
            for each in results
        ]
        yield BarChart.of(f"{label}: {results[0].quantity} for the same work", bars)


def _watched(server: ServerEvidence) -> Iterator[BarChart]:
    window = server.window
    shares = {
        "blocks from outside the cache": window.read_percent,
        "blocks for scans": window.scan_percent,
        "blocks for TOAST": window.toast_percent,
        "WAL that is page images, at most": window.image_percent,
    }
    yield BarChart(
        "While the server was watched",
        [Bar(name, share, f"{share:.1f}%") for name, share in shares.items() if share is not None],
        100,
    )
    if server.widths:
        bars = [
            Bar(short_size(each.block_size), each.toasted_percent, f"{each.toasted_percent:.0f}%")
            for each in server.widths
        ]
        yield BarChart("Bytes in rows that would be toasted", bars, 100)


def _forecast(wal: WalForecast) -> BarChart:
    own = wal.at(wal.block_size)
    amounts = {short_size(each.block_size): each.wal_bytes for each in wal.sizes}
    amounts |= {
        f"wal_compression {name}": size
        for name, size in own.with_compression.items()
        if name != wal.wal_compression
    }
    amounts |= {
        f"checkpoints {each.factor} times as far apart": each.wal_bytes for each in wal.rarer_checkpoints
    }

    def tone(size: int) -> str:
        return "same" if size == own.wal_bytes else "faster" if size < own.wal_bytes else "slower"

    return BarChart.of(
        "The WAL of the same work",
        [Bar(name, size, format_size(size), tone(size)) for name, size in amounts.items()],
    )
