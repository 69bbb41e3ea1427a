"""What is compared with what, and the target of each comparison."""

from dataclasses import dataclass, replace

from services import Echo, RoundTrip
from tools import BANDWIDTH, CPU, LATENCY, RATE
from tools import Example, Ordinary, OrdinaryOnCard, PacedLoop, Perftest
from tools import Sockperf, Tool, TunedPerftest, TunedUcx, Ucx, Verbline
from transfers import PAGES, Nixl, OverRails, Yardstick

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Row:
    name: str
    figure: str
    # For ours over theirs: the most for a cost, else the least.
    target: float
    ours: Tool
    theirs: Tool

    @property
    def is_on_card(self):
        return self.ours.fabric is None

    def tools(self):
        """All that it may start. Two hosts name them by their place here."""
        return [self.ours, *self.theirs.variants()]


def shm(tool, test, size, count, flags=""):
    return tool(test, size, count, flags, "shm")


def net(tool, test, size, count, flags=""):
    return tool(test, size, count, flags, "net")


def beside_ucx(name, figure, target, ours, theirs, size, count):
    return Row(name, figure, target, shm(Verbline, ours, size, count), shm(TunedUcx, theirs, size, count))


def software_rows():
    """Like is beside like: tagged messages with tagged ones, a connection with active messages."""
    small, trip = (64, 10_000_000), (8, 1_000_000)
    return [
        beside_ucx("shm-send-rate", RATE, 3, "send-bw", "tag_bw", *small),
        beside_ucx("shm-conn-rate", RATE, 4, "conn-bw", "ucp_am_bw", *small),
        beside_ucx("shm-tag-rate", RATE, 3, "tag-bw", "tag_bw", *small),
        beside_ucx("shm-send-latency", LATENCY, 1, "send-lat", "tag_lat", *trip),
        beside_ucx("shm-conn-latency", LATENCY, 1.25, "conn-lat", "ucp_am_lat", *trip),
        beside_ucx("shm-tag-latency", LATENCY, 1.5, "tag-lat", "tag_lat", *trip),
        beside_ucx("shm-tag-bandwidth", BANDWIDTH, 2.5, "tag-bw", "tag_bw", 16 * KIB, 200_000),
        beside_ucx("shm-send-bandwidth", BANDWIDTH, 1.5, "send-bw", "tag_bw", MIB, 5000),
        Row("net-conn-rate", RATE, 1.5,
            net(Verbline, "conn-bw", 64, 10_000_000), net(Example, "framed_peer", 64, 10_000_000)),
        Row("net-conn-latency", LATENCY, 1.1,
            net(Verbline, "conn-lat", 64, 60_000), net(Sockperf, "pp", 64, 1, "--tcp --nonblocked")),
        Row("net-conn-bandwidth", BANDWIDTH, 1,
            net(Verbline, "conn-bw", MIB, 2500), net(Ucx, "tag_bw", MIB, 2500)),
    ]


def ordinary_rows():
    """The ordinary program on the default device, which takes shm here, and on net, each beside TCP."""
    works = [
        ("ping-pong", RATE, "ping-pong", 64), ("paced-cpu", CPU, "paced", 64), ("paced-latency", LATENCY, "paced", 64),
        ("think", RATE, "think", 64), ("stream-64", RATE, "stream", 64), ("stream-16k", RATE, "stream", 16 * KIB),
        ("stream-1m", RATE, "stream", MIB), ("mixed", RATE, "mixed", 64), ("pipeline", RATE, "pipeline", 64),
        ("calls", RATE, "calls", 64), ("fan-in", RATE, "fan-in", 64),
    ]
    styles = {"tokio": "", "single": "--workers 0", "bytes": "--bytes", "smol": "--smol"}
    rows = []
    for style, flags in styles.items():
        for over, least_rate, most_cost in [("default", 1.5, 1), ("net", 0.9, 1.3)]:
            for name, figure, work, size in works:
                ours, theirs = (Ordinary(work, size, 400, flags, link) for link in (over, "tcp"))
                target = least_rate if figure == RATE else most_cost
                rows.append(Row(f"ordinary-{style}-{over}-{name}", figure, target, ours, theirs))
    connect = (Ordinary("connect", 64, 400, "", link) for link in ("default", "tcp"))
    workers = (Ordinary("compute", 64, 400, f"--workers {count}", "default") for count in (2, 1))
    return rows + [Row("ordinary-connect", LATENCY, 10, *connect), Row("ordinary-workers", RATE, 1.6, *workers)]


def service_rows():
    """Calls and tonic on tokio with default settings, except for the one row that spins."""

    def echo(system, over, callers, size=64):
        return Echo(f"echo-{system}", size, 500, f"--callers {callers}", over)

    on_tokio = "--runtime tokio --wait spin-then-sleep"
    rows = [
        Row("calls-shm-tarpc", RATE, 10, echo("calls", "default", 64), echo("tarpc", "tcp", 64)),
        Row("calls-net-tarpc", RATE, 2, echo("calls", "net", 64), echo("tarpc", "tcp", 64)),
        Row("calls-net-ruapc", RATE, 1.2, echo("calls", "net", 64), echo("ruapc", "tcp", 64)),
        beside_ucx("calls-shm-rate", RATE, 0.6, "call-rate", "ucp_am_bw", 64, 4_000_000),
    ]
    for on, count in [(shm, 400_000), (net, 30_000)]:
        ours, theirs = on(Verbline, "call-lat", 64, count, on_tokio), on(RoundTrip, "conn-lat", 64, count, on_tokio)
        rows.append(Row(f"calls-{ours.fabric}-latency", LATENCY, 1.15, ours, theirs))
    for fabric, over, target in [("shm", "default", 1.2), ("net", "net", 0.95)]:
        for name, callers, size in [("lone", 1, 64), ("32", 32, 64), ("1m", 1, MIB)]:
            ours, theirs = (echo("tonic", link, callers, size) for link in (over, "tcp"))
            rows.append(Row(f"tonic-{fabric}-{name}", RATE, target, ours, theirs))
    return rows


def card_rows(is_emulated):
    """Each run lasts about half a second: an emulated card takes far longer for a message."""
    small, large, trips, packed = (
        (8192, 512, 2000, 300_000) if is_emulated else (4_096_000, 64_000, 200_000, 20_000_000)
    )
    rows = []
    for verb in ("send", "write"):
        for kind, figure, size, count in [("rate", RATE, 64, small), ("bandwidth", BANDWIDTH, 64 * KIB, large)]:
            ours, theirs = Verbline(f"{verb}-bw", size, count), TunedPerftest(f"ib_{verb}_bw", size, count)
            rows.append(Row(f"verbs-{verb}-{kind}", figure, 1, ours, theirs))
    send_latency, tag_rate = Verbline("send-lat", 8, trips, "-I 8"), Verbline("tag-bw", 64, packed)
    conn_bandwidth = Verbline("conn-bw", 64 * KIB, large)
    return rows + [
        Row("verbs-send-latency", LATENCY, 1, send_latency, Perftest("ib_send_lat", 8, trips, "-I 8")),
        Row("verbs-conn-latency", LATENCY, 1.25, Verbline("conn-lat", 8, trips), send_latency),
        Row("verbs-call-latency", LATENCY, 1.15, Verbline("call-lat", 64, trips), RoundTrip("conn-lat", 64, trips)),
        Row("verbs-conn-rate", RATE, 15, Verbline("conn-bw", 64, packed), Perftest("ib_send_bw", 64, small)),
        # With a receive for each message, the stock server loses none and so does not wait for more.
        Row("verbs-tag-rate", RATE, 10, tag_rate,
            Perftest("ib_send_bw", 64, small, f"-c UD -r {min(small, 16_000)}")),
        Row("verbs-paced-cpu", CPU, 1.3, OrdinaryOnCard("paced", 64, 2000), PacedLoop("paced", 64, 2000)),
        Row("verbs-conn-loss", BANDWIDTH, 0.5, replace(conn_bandwidth, loss=1), conn_bandwidth),
        Row("verbs-tag-loss", RATE, 0.7, Verbline("tag-bw", 64, packed, loss=1), tag_rate),
    ]


def transfer_rows(is_emulated):
    """Writes of scattered pages. An emulated card gets fewer, or a run would take minutes."""
    rows = []
    for name, size, count in [("4k", 4 * KIB, 200), ("64k", 64 * KIB, 12)]:
        on_shm, of_vec, on_net = (
            on(Verbline, "transfer-bw", size, count, flags) for on, flags in [(shm, ""), (shm, "--vec"), (net, "")])
        rows += [
            Row(f"transfer-shm-{name}", BANDWIDTH, 0.8, on_shm, Yardstick("memcpy", size, count)),
            Row(f"transfer-shm-vec-{name}", BANDWIDTH, 0.8, of_vec, Yardstick("memcpy", size, count)),
            Row(f"transfer-net-{name}", BANDWIDTH, 0.8, on_net, Yardstick("tcp", size, count)),
            Row(f"transfer-nixl-shm-{name}", BANDWIDTH, 1.5, on_shm, shm(Nixl, "write", size, count // 4)),
            Row(f"transfer-nixl-net-{name}", BANDWIDTH, 1.5, on_net, net(Nixl, "write", size, count // 4)),
        ]
        pages, count = (min(PAGES, 16 * MIB // size), 2) if is_emulated else (PAGES, count)
        ours = Verbline("transfer-bw", size, count, f"--pages {pages}")
        theirs = TunedPerftest("ib_write_bw", size, pages * count // 64 * 64)
        rows.append(Row(f"verbs-transfer-{name}", BANDWIDTH, 0.95, ours, theirs))
    two, one = (OverRails("transfer-bw", 64 * KIB, 2, "--pages 64", rails=rails) for rails in (2, 1))
    return rows + [Row("verbs-transfer-rails", BANDWIDTH, 1.7, two, one)]


def all_rows(is_emulated):
    rows = ordinary_rows() + software_rows() + service_rows() + card_rows(is_emulated) + transfer_rows(is_emulated)
    return {row.name: row for row in rows}
