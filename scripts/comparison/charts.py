"""The sweeps over sizes and percentiles on shm, and their charts as SVG."""

import math
from html import escape
from statistics import median

from rows import shm
from tools import BANDWIDTH, LATENCY, RATE, Ucx, Verbline

SIZES = [16 << 2 * step for step in range(10)]
PERCENTILES = [10, 25, 50, 75, 90, 95, 99]
REPEATS = 3
LAYERS = ("send", "conn", "tag")
COLOURS = ["#0072b2", "#009e73", "#e69f00", "#555555"]
WIDTH, HEIGHT = 720, 400
LEFT, RIGHT, TOP, BOTTOM = 70, 560, 45, 345


def sweep_sizes(host):
    """For each series, its rate and bandwidth at each size."""
    tests = {f"{layer}-bw": (Verbline, f"{layer}-bw") for layer in LAYERS}
    tests["UCX tag_bw"] = (Ucx, "tag_bw")
    series = {name: {RATE: [], BANDWIDTH: []} for name in tests}
    for size in SIZES:
        count = min(2_000_000, (1 << 30) // size)
        tools = {name: shm(tool, test, size, count) for name, (tool, test) in tests.items()}
        rounds = [{name: host.run(tool) for name, tool in tools.items()} for _ in range(REPEATS)]
        for name, figures in series.items():
            for figure, values in figures.items():
                values.append(median(runs[name][figure] for runs in rounds))
    return {"sizes": SIZES, "series": series}


def sweep_percentiles(host):
    """For each series, its latency at each percentile. UCX gives one percentile in a run."""
    rounds = []
    for _ in range(REPEATS):
        runs = {}
        for layer in LAYERS:
            times = dict(host.run(shm(Verbline, f"{layer}-lat", 8, 200_000))["percentiles_us"])
            runs[f"{layer}-lat"] = [times[rank] for rank in PERCENTILES]
        ucx = [shm(Ucx, "tag_lat", 8, 200_000, f"-R {rank}") for rank in PERCENTILES]
        rounds.append({**runs, "UCX tag_lat": [host.run(tool)[LATENCY] for tool in ucx]})
    series = {name: [median(times) for times in zip(*(runs[name] for runs in rounds))] for name in rounds[0]}
    return {"percentiles": PERCENTILES, "series": series}


def draw_sizes(sweep, folder):
    labels = [size_label(size) for size in sweep["sizes"]]
    for file, title, unit, figure in [
        ("rate-by-size.svg", "Message rate on shm", "million messages a second", RATE),
        ("bandwidth-by-size.svg", "Bandwidth on shm", "MiB/s", BANDWIDTH),
    ]:
        series = {name: figures[figure] for name, figures in sweep["series"].items()}
        (folder / file).write_text(chart(title, "message size", labels, unit, series, figure == RATE))


def draw_percentiles(sweep, folder):
    series = {name: [time * 1000 for time in times] for name, times in sweep["series"].items()}
    title, unit = "Latency of 8 bytes on shm", "half a round trip, ns"
    text = chart(title, "percentile", sweep["percentiles"], unit, series, False)
    (folder / "latency-by-percentile.svg").write_text(text)


def size_label(size):
    unit = min(2, int(math.log(size, 1024) + 1e-9))
    return f"{size >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"


def axis(values, is_logarithmic):
    """The ticks that span `values`, and a function from a value to its height."""
    if is_logarithmic:
        low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
        ticks, scale = [10.0**power for power in range(low, high + 1)], math.log10
    else:
        decade = 10 ** math.floor(math.log10(max(values) / 6))
        step = next(decade * factor for factor in (1, 2, 5, 10) if max(values) <= 6 * decade * factor)
        ticks, scale = [step * index for index in range(math.ceil(max(values) / step) + 1)], float
    start, span = scale(ticks[0]), scale(ticks[-1]) - scale(ticks[0])
    return ticks, lambda value: round(BOTTOM - (BOTTOM - TOP) * (scale(value) - start) / span, 1)


def chart(title, x_title, labels, y_title, series, is_logarithmic):
    """A line for each series, over evenly spaced labels."""

    def text(x, y, words, anchor="middle", more=""):
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {more}>{escape(str(words))}</text>'

    ticks, height = axis([value for values in series.values() for value in values], is_logarithmic)
    places = [round(LEFT + (RIGHT - LEFT) * index / (len(labels) - 1)) for index in range(len(labels))]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" font-size="12">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        text(LEFT, 25, title, "start", 'font-size="16" font-weight="bold"'),
        text((LEFT + RIGHT) // 2, BOTTOM + 42, x_title),
        text(-(TOP + BOTTOM) // 2, 16, y_title, more='transform="rotate(-90)"'),
    ]
    for tick in ticks:
        parts.append(f'<path d="M{LEFT} {height(tick)}H{RIGHT}" stroke="#dddddd"/>')
        parts.append(text(LEFT - 8, height(tick) + 4, f"{tick:,g}", "end"))
    parts += [text(x, BOTTOM + 20, label) for x, label in zip(places, labels)]
    for index, ((name, values), colour) in enumerate(zip(series.items(), COLOURS)):
        points = [(x, height(value)) for x, value in zip(places, values)]
        stroke, y = f'stroke="{colour}" stroke-width="2" fill="none"', TOP + 10 + 22 * index
        parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" {stroke}/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in points]
        parts += [f'<path d="M{RIGHT + 20} {y}h24" {stroke}/>', text(RIGHT + 52, y + 4, name, "start")]
    return "\n".join(parts) + "\n</svg>\n"
