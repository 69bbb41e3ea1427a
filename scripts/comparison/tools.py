"""The programs that are compared: how each is started, and what its output means."""

import csv
import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import ucx

ROOT = Path(__file__).resolve().parents[2]
RELEASE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "release"
UCX = ucx.Installation(RELEASE.parent)
LOOPBACK, VM_CARD = "127.0.0.1", "192.0.2.1"
# The virtual machine's cable, and one that a row may add. Each has a card at both ends.
CABLES = (("veth0", "veth1"), ("veth2", "veth3"))

# The figures that a run can give, under verbline-perf's names.
RATE, BANDWIDTH, LATENCY, CPU = "msg_rate_mpps", "bw_mib_s", "t_typical_us", "cpu_us"
UNITS = {RATE: "M/s", BANDWIDTH: "MiB/s", LATENCY: "us", CPU: "us"}
# Those of which less is better.
COSTS = (LATENCY, CPU)


@dataclass(frozen=True)
class End:
    """Where one end of a run is."""

    port: int
    # The card, for the tools that run on one.
    device: str
    is_server: bool
    # The server's address. For a server, None means all of its addresses.
    host: str


@dataclass(frozen=True)
class Tool:
    """A test with its size and count. Subclasses are the programs."""

    test: str
    size: int
    count: int
    flags: str = ""
    # shm or net. Without one, it runs on the card.
    fabric: str = None
    # The percentage of packets dropped in each direction meanwhile.
    loss: int = 0

    packages = ()
    has_server = True
    server_ends_by_itself = True

    @property
    def needs_vm(self):
        return self.loss > 0

    def set_up(self):
        """Prepares the machine. Gives links of the virtual machine, each with what netem does to it meanwhile."""
        return dict.fromkeys(CABLES[0], f"loss {self.loss}%") if self.loss else {}

    def command(self, end):
        raise NotImplementedError

    def figures(self, output):
        """The figures in the client's output."""
        raise NotImplementedError

    def environment(self):
        return {}

    def variants(self):
        """The forms of it among which a trial picks the best."""
        return [self]

    def describe(self):
        words = self.command(End(0, "CARD", False, "SERVER"))
        words = [f"{name}={value}" for name, value in self.environment().items()] + words
        text = " ".join(map(str, words)).replace(" -p 0", "")
        text = text.replace(f"{RELEASE}/", "").replace(f"{UCX.prefix}/bin/", "")
        return text + (f" (under {self.loss}% loss)" if self.loss else "")


class Verbline(Tool):
    def command(self, end):
        words = [RELEASE / "verbline-perf", self.test, "-d", self.fabric or end.device]
        words += ["-s", self.size, "-n", self.count, *self.flags.split(), "--json", "-p", end.port]
        if end.host is None:
            return words
        return words + (["--source_ip", end.host] if end.is_server else [end.host])

    def figures(self, output):
        return json.loads(output.splitlines()[-1])


class Perftest(Tool):
    packages = ("perftest",)

    def command(self, end):
        words = [self.test, "-d", end.device, "-s", self.size, "-n", self.count]
        words += [*self.flags.split(), "-F", "-p", end.port]
        return words if end.is_server else words + [end.host]

    def figures(self, output):
        row = re.findall(rf"^ {self.size}\s+\d+\s.*", output, re.MULTILINE)[-1].split()
        if self.test.endswith("_lat"):
            return {LATENCY: float(row[4])}
        return {BANDWIDTH: float(row[3]), RATE: float(row[4])}


class TunedPerftest(Perftest):
    """perftest at its best flags. Its count must be a multiple of 64."""

    def variants(self):
        lists = ["", "-l 16 -Q 16", "-l 64 -Q 64"]
        if self.test == "ib_send_bw":
            lists.append("-l 64 -Q 64 --recv_post_list 32")
        inline = f"-I {self.size}" if self.size <= 128 else ""
        choices = dict.fromkeys([f"{flags} {inline}".strip() for flags in lists] + [lists[-1]])
        return [replace(self, flags=flags) for flags in choices]


@dataclass(frozen=True)
class Ucx(Tool):
    # UCX's own settings, as NAME=VALUE words.
    settings: str = ""

    def environment(self):
        settings = dict(word.split("=") for word in self.settings.split())
        if self.fabric == "shm":
            return {"UCX_TLS": "sm,self", **settings}
        return {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", **settings}

    def command(self, end):
        words = [UCX.program("ucx_perftest"), "-t", self.test, "-s", self.size, "-n", self.count]
        words += ["-w", min(self.count // 10, 10_000), *self.flags.split(), "-f", "-v", "-p", end.port]
        return words if end.is_server else words + [end.host]

    def figures(self, output):
        table = [line for line in output.splitlines() if re.match(r"iterations,|\s*\d+,", line)]
        row = list(csv.DictReader(table))[-1]
        latency = next(value for name, value in row.items() if re.search("percentile|typical", name))
        rate, bandwidth = float(row["overall_mr"]) / 1e6, float(row["overall_bw"])
        return {LATENCY: float(latency), RATE: rate, BANDWIDTH: bandwidth}


class TunedUcx(Ucx):
    """ucx_perftest on shared memory, at its best flags and settings."""

    def variants(self):
        if self.test.endswith("_lat"):
            choices = [("", ""), ("", "UCX_TLS=posix,self"), ("", "UCX_PROTO_ENABLE=n")]
        elif self.size <= 1024:
            long_ring = "UCX_MM_FIFO_SIZE=1024"
            choices = [("", ""), ("-O 1", ""), ("-O 1", long_ring), ("-O 256", long_ring), ("", "UCX_PROTO_ENABLE=n")]
        else:
            # Two copies through shared segments, or one by the kernel.
            eager, rendezvous = "UCX_RNDV_THRESH=inf", "UCX_RNDV_THRESH=1024"
            choices = [("", ""), ("", eager), ("", f"{eager} UCX_MM_SEG_SIZE=32k"), ("-z", rendezvous)]
        return [replace(self, flags=flags, settings=settings) for flags, settings in choices]


class Sockperf(Tool):
    """Its count is in seconds."""

    packages = ("sockperf",)
    server_ends_by_itself = False

    def command(self, end):
        role = ["sr"] if end.is_server else [self.test, "-m", self.size, "-t", self.count]
        return ["sockperf", *role, *self.flags.split(), "-i", end.host, "-p", end.port]

    def figures(self, output):
        return {LATENCY: float(re.findall(r"percentile 50\.000 =\s*([\d.]+)", output)[-1])}


class Example(Tool):
    """An example of verbline-perf that runs both its ends."""

    has_server = False

    def command(self, end):
        return [RELEASE / "examples" / self.test, self.size, self.count]

    figures = Verbline.figures


class Ordinary(Example):
    """The ordinary program. Its fabric is what it runs over, and its count is in milliseconds."""

    def command(self, end):
        words = [RELEASE / "examples" / "ordinary", self.test, "--over", self.fabric, "--size", self.size]
        return words + ["--milliseconds", self.count, *self.flags.split()]


class OrdinaryOnCard(Ordinary):
    """Both its ends are on the VM's first card."""

    needs_vm = True

    def command(self, end):
        return Ordinary.command(replace(self, fabric=end.device), end) + ["--address", f"{VM_CARD}:0"]


class PacedLoop(Example):
    """paced.c, likewise."""

    packages = ("gcc", "librdmacm-dev")
    SOURCE, PROGRAM = Path(__file__).with_name("paced.c"), RELEASE / "paced"

    def command(self, end):
        return [self.PROGRAM, VM_CARD, end.port, self.count]
