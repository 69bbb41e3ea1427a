"""The programs of the transfer rows. A count is of transfers, each of scattered pages."""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from tools import CABLES, RELEASE, ROOT, Example, Verbline

PAGES = 2000
NIXL_VERSION = "1.5.2"
NIXL = RELEASE.parent / f"nixl-{NIXL_VERSION}"


class Yardstick(Example):
    """A local memcpy of the pages, or a TCP stream of as many bytes."""

    def variants(self):
        return [self, replace(self, test="tcp-spin")] if self.test == "tcp" else [self]

    def command(self, end):
        return [RELEASE / "examples" / "pages_peer", self.test, self.size, PAGES, self.count]


class Nixl(Example):
    """NIXL over the UCX that its package brings, at its best settings. Its flags are UCX's."""

    packages = ("python3-venv",)

    def environment(self):
        transports = "sm,self,tcp" if self.fabric == "shm" else "tcp"
        return {"UCX_TLS": transports, "UCX_NET_DEVICES": "lo", **dict(word.split("=") for word in self.flags.split())}

    def variants(self):
        segments = "UCX_MM_SEG_SIZE=65k UCX_MM_FIFO_SIZE=256" if self.fabric == "shm" else "UCX_TCP_TX_SEG_SIZE=65k UCX_TCP_RX_SEG_SIZE=256k"
        return [replace(self, flags=flags) for flags in ("", segments)]

    def command(self, end):
        return [NIXL / "bin" / "python", "-B", Path(__file__).with_name("nixl_pages.py"), self.size, PAGES, self.count]

    def describe(self):
        return super().describe().replace(f"{NIXL}/bin/", "").replace(f"{ROOT}/", "")

    @staticmethod
    def install(call):
        """Its package asks for PyTorch, which host memory does not need."""
        if not (NIXL / "bin" / "python").exists():
            call(sys.executable, "-m", "venv", NIXL)
        call(NIXL / "bin" / "pip", "install", "--quiet", "--no-deps", f"nixl-cu12=={NIXL_VERSION}", "numpy")


@dataclass(frozen=True)
class OverRails(Verbline):
    """Default devices in the VM, each with its end of so many cables that are shaped to one rate."""

    rails: int = 1

    needs_vm = True
    RATE = "24mbit"

    def command(self, end):
        cards = ",".join(cable[end.is_server].replace("veth", "rxe") for cable in CABLES[:self.rails])
        words = super().command(end)
        del words[2:4]
        return ["env", "-u", "VERBLINE_DEVICE", f"VERBLINE_CARDS={cards}", "VERBLINE_FABRICS=verbs", *words]

    def set_up(self):
        if not Path("/sys/class/net/veth2").exists():
            add_cable()
        return {link: f"rate {self.RATE}" for cable in CABLES for link in cable}


def add_cable():
    commands = ["ip link add veth2 type veth peer name veth3"]
    for host, link in enumerate(CABLES[1], 1):
        commands += [f"ip address add 198.51.100.{host}/24 dev {link}", f"ip link set {link} up"]
        commands += [f"rdma link add {link.replace('veth', 'rxe')} type rxe netdev {link}"]
    for command in commands + ["sleep 1"]:
        subprocess.run(command.split(), check=True)
