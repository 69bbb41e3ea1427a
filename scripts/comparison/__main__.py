"""Measures verbline beside its peers, in alternating pairs of runs.

With no ROW it runs them all: the verbs rows on Soft-RoCE in QEMU, unless -d names a card.
Between two hosts with cards, run `scripts/compare --serve` on one, and then
`scripts/compare --host THAT_HOST` on the other.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import charts
import services
import ucx
from hosts import Failure, OneHost, TwoHosts, is_emulated, serve
from rows import all_rows
from tools import COSTS, LOOPBACK, RELEASE, ROOT, UCX, UNITS, VM_CARD, Example, PacedLoop, Ucx
from transfers import Nixl

# The version of results.json.
FORMAT = 1
NULL_ROWS = {"null-instructions": "instructions", "null-timings": "timings"}
CHART_ROWS = {
    "chart-sizes": (charts.sweep_sizes, charts.draw_sizes),
    "chart-percentiles": (charts.sweep_percentiles, charts.draw_percentiles),
}
CONFORMANCE_ROW = "http-conformance"
NAMES = [*all_rows(True), CONFORMANCE_ROW, *NULL_ROWS, *CHART_ROWS]
LINE = "{:38} {:>15} {:>15} {:>6}  {:14} {:9} {}"


def parse_arguments():
    parser = argparse.ArgumentParser(
        "scripts/compare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="a row's name, or its start such as shm or verbs-send")
    add("--list", action="store_true", help="show each row's commands, and run nothing")
    add("--pairs", type=int, default=5, help="pairs of runs in a row (default: 5)")
    add("--out", type=Path, default=RELEASE.parent / "compare",
        help="the folder of results.json and the charts (default: target/compare)")
    add("--no-build", action="store_true", help="neither install nor build anything")
    add("-d", "--device", help="the card for the verbs rows")
    add("--server-device", help="another card of this host for their servers")
    add("--host", help="run the verbs rows against this host")
    add("--serve", nargs="?", const="", metavar="IP", help="be that host, listening on IP (default: all)")
    add("--port", type=int, default=18514, help="the port of --serve (default: 18514)")
    options = parser.parse_args()
    if options.pairs < 1:
        parser.error("--pairs takes 1 or more")
    options.is_remote = options.host is not None or options.serve is not None
    known = [name for name in NAMES if is_possible(name, options)]
    for start in options.rows:
        if not any(name.startswith(start) for name in known):
            parser.error(f"no row that can run here starts with {start}. The rows: {' '.join(known)}")
    options.names = [name for name in known if name.startswith(tuple(options.rows or [""]))]
    return options


def is_possible(name, options):
    row = all_rows(True).get(name)
    if options.is_remote:
        return row is not None and row.is_on_card and not row.ours.needs_vm
    return row is None or not row.ours.needs_vm or not options.device or "SOFTROCE_VM" in os.environ


def call(*command, **more):
    command = [str(word) for word in command]
    result = subprocess.run(command, cwd=ROOT, text=True, **more)
    if result.returncode != 0:
        raise Failure(f"`{' '.join(command)[:100]}` failed")
    return result.stdout


def uses_ucx(name):
    row = all_rows(True).get(name)
    return name in CHART_ROWS or (row is not None and isinstance(row.theirs, Ucx))


def announce_ucx():
    version = UCX.version()
    advice = f"with micromamba on the PATH, this script installs {ucx.VERSION} from conda-forge"
    if version is None:
        raise Failure(f"there is no ucx_perftest with its ucx_info: {advice}")
    is_expected = version.startswith(f"{ucx.VERSION}.")
    print(f"UCX {version}" + ("" if is_expected else f", but the targets are for another release: {advice}"))


def prepare(options):
    """Installs and builds what the chosen rows need."""
    rows = [row for name, row in all_rows(True).items() if name in options.names]
    tools = [tool for row in rows for tool in row.tools()]
    has_null = any(name in NULL_ROWS for name in options.names)
    packages = {package for tool in tools for package in tool.packages}
    packages |= {"valgrind"} if "null-instructions" in options.names else set()
    call("scripts/xtask", "install", "libibverbs1", "librdmacm1", "ibverbs-providers", *sorted(packages))
    if any(row.is_on_card for row in rows) and not options.device and not options.is_remote:
        call("scripts/softroce-vm", "--prepare")
    if any(map(uses_ucx, options.names)):
        UCX.install()
    build = ["cargo", "build", "--release", "--package", "verbline-perf"]
    call(*build)
    if any(isinstance(tool, Example) for tool in tools):
        call(*build, "--examples")
    programs = {tool.test for tool in tools if isinstance(tool, services.Echo)}
    if CONFORMANCE_ROW in options.names:
        programs.add("h2-server")
        call(*services.INSTALL_HTTPWG)
    if programs:
        call(*services.build_command(programs))
    if any(isinstance(tool, PacedLoop) for tool in tools):
        call("gcc", "-O2", "-o", PacedLoop.PROGRAM, PacedLoop.SOURCE, "-lrdmacm", "-libverbs")
    if any(isinstance(tool, Nixl) for tool in tools):
        Nixl.install(call)
    if has_null:
        call("cargo", "bench", "--package", "verbline", "--bench", "null", "--no-run")


def default_card():
    listing = call(RELEASE / "verbline-perf", "devices", "--json", stdout=subprocess.PIPE)
    for device in map(json.loads, listing.splitlines()):
        if device.get("default") and device["fabric"] == "verbs":
            return device["device"]
    raise Failure("this host has no active card: see `verbline-perf doctor`")


def best_variant(row, host):
    """The form of their tool that is fastest in one trial each. A card may refuse some."""
    variants, scores = row.theirs.variants(), {}
    for tool in variants if len(variants) > 1 else []:
        try:
            scores[tool] = host.run(tool, row)[row.figure]
        except Failure as failure:
            print(f"{row.name}: left out `{tool.describe()}`: {failure}", file=sys.stderr)
    best = min if row.figure in COSTS else max
    return best(scores, key=scores.get, default=variants[0])


def compare(row, host, pairs):
    tools, values = (row.ours, best_variant(row, host)), ([], [])
    for pair in range(pairs):
        # Each goes first in turn, so that a drift favours neither.
        for side in (pair % 2, 1 - pair % 2):
            values[side].append(host.run(tools[side], row)[row.figure])
    ours, theirs = values
    ratios = [one / other for one, other in zip(ours, theirs)]
    ratio = median(ratios)
    is_met = ratio <= row.target if row.figure in COSTS else ratio >= row.target
    is_level = row.target == 1 and abs(ratio - 1) <= 0.05
    result = {
        "figure": row.figure,
        "ours": {"command": tools[0].describe(), "values": ours},
        "theirs": {"command": tools[1].describe(), "values": theirs},
        "ratio": ratio,
        "spread": [min(ratios), max(ratios)],
        "target": row.target,
        "verdict": "met" if is_met else "level" if is_level else "missed",
    }
    return {**result, "device": host.device, "emulated": is_emulated(host.device)} if row.is_on_card else result


def show(name, result):
    def side(which):
        value = median(result[which]["values"])
        return f"{value:,.0f} " if value >= 1000 else f"{value:.4g} "

    unit, sign = UNITS[result["figure"]], "<=" if result["figure"] in COSTS else ">="
    spread = "{:.2f} to {:.2f}".format(*result["spread"])
    verdict = result["verdict"] + (" (emulated)" if result.get("emulated") else "")
    cells = [side("ours") + unit, side("theirs") + unit, f"{result['ratio']:.2f}", spread]
    print(LINE.format(name, *cells, f"{sign} {result['target']}", verdict), flush=True)


def load(folder):
    """The rows saved in `folder`, unless they are of another format."""
    try:
        saved = json.loads((folder / "results.json").read_text())
        return saved["rows"] if saved["format"] == FORMAT else {}
    except (OSError, KeyError, TypeError, ValueError):
        return {}


def save(folder, results):
    """Adds `results` to those saved before, each with its machine and time."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    setting = {
        "cpu": model[1] if model else platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    }
    rows = load(folder)
    for name, result in results.items():
        rows[name] = {**result, **setting, **({"ucx": UCX.version()} if uses_ucx(name) else {})}
    (folder / "results.json").write_text(json.dumps({"format": FORMAT, "rows": rows}, indent=1) + "\n")


def run_in_guest(names, options):
    """Runs these rows within one boot, and gives those that gave a result."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([
            "scripts/softroce-vm", "--rw", folder, "--env", "CARGO_TARGET_DIR", sys.executable, "-B",
            "scripts/comparison", "--no-build", "-d", "rxe0", "--server-device", "rxe1",
            "--pairs", str(options.pairs), "--out", folder, *names], cwd=ROOT)
        return load(Path(folder))


def check_conformance(card):
    """hyper must pass each case over verbline that it passes over TCP."""
    links = {card: VM_CARD if is_emulated(card) else LOOPBACK} if card else {"shm": LOOPBACK, "net": LOOPBACK}
    runs = {over: services.conformance(over, address) for over, address in {"tcp": LOOPBACK, **links}.items()}
    counts = (f"{over} {len(passed)} of {len(passed) + len(failed)}" for over, (passed, failed) in runs.items())
    print(f"{CONFORMANCE_ROW:38} passed: {', '.join(counts)}", flush=True)
    for over in links:
        # Some cases race the server's answer, on TCP too, so one that differs is tried again.
        differing = sorted(set(runs["tcp"][0]) - set(runs[over][0]))
        passes = lambda case: any(case in services.conformance(over, links[over], case)[0] for _ in range(10))
        worse = [case for case in differing if not passes(case)]
        for case in differing:
            print(f"{'':38} {over}: {'failed each time' if case in worse else 'passed when repeated'}: {case}", flush=True)
        if worse or not runs["tcp"][0]:
            raise Failure(f"on {over}: {'; '.join(worse) or 'no case has run'}")
    return {over: {"passed": len(passed), "failed": failed} for over, (passed, failed) in runs.items()}


def run_row(name, host, options):
    if name == CONFORMANCE_ROW:
        return check_conformance(options.device)
    if name in NULL_ROWS:
        bench = ["cargo", "bench", "--quiet", "--package", "verbline", "--bench", "null"]
        report = call(*bench, "--", NULL_ROWS[name], stdout=subprocess.PIPE).strip()
        print(f"\n{report}\n", flush=True)
        return {"report": report.splitlines()}
    if name in CHART_ROWS:
        sweep, draw = CHART_ROWS[name]
        result = sweep(host)
        draw(result, options.out)
        print(f"{name:38} drawn in {options.out}", flush=True)
        return result
    result = compare(all_rows(is_emulated(host.device))[name], host, options.pairs)
    show(name, result)
    return result


def run_rows(options):
    """Gives the names of the rows that could not be measured."""
    if options.host:
        host = TwoHosts(options.device, options.host, options.port)
    else:
        host = OneHost(options.device, options.server_device)
    if any(map(uses_ucx, options.names)):
        announce_ucx()
    options.out.mkdir(parents=True, exist_ok=True)
    if "SOFTROCE_VM" not in os.environ:
        print(LINE.format("row", "ours", "theirs", "ratio", "spread", "target", ""), flush=True)
    in_guest = [name for name in options.names if name.startswith("verbs-") and not options.device]
    measured = set()
    for name in options.names:
        try:
            if name not in in_guest:
                results = {name: run_row(name, host, options)}
            else:
                results = run_in_guest(in_guest, options) if name == in_guest[0] else {}
            save(options.out, results)
            measured.update(results)
        except Failure as failure:
            print(f"{name:38} FAILED: {failure}", flush=True)
    return [name for name in options.names if name not in measured]


def main():
    options = parse_arguments()
    if options.list:
        rows = all_rows(is_emulated(options.device) and not options.is_remote)
        for name in options.names:
            tools = [rows[name].ours, rows[name].theirs] if name in rows else []
            print(name, *(tool.describe() for tool in tools), sep="\n    ")
        return
    if not options.no_build:
        prepare(options)
    if options.is_remote:
        options.device = options.device or default_card()
    if options.serve is not None:
        serve(options.device, options.serve or None, options.port)
    elif unmeasured := run_rows(options):
        raise Failure(f"no result for {', '.join(unmeasured)}")


try:
    main()
except (Failure, OSError) as failure:
    sys.exit(f"compare: {failure}")
except KeyboardInterrupt:
    sys.exit(130)
