"""Calls and HTTP beside their peers. The programs are a crate of their own, in `services/`."""

import re
import subprocess
from pathlib import Path

from tools import LATENCY, RELEASE, Tool, Verbline

TARGET = RELEASE.parent / "services"
HTTPWG = TARGET / "bin" / "httpwg"


def build_command(programs):
    manifest = Path(__file__).with_name("services") / "Cargo.toml"
    words = ["cargo", "build", "--release", "--manifest-path", manifest, "--target-dir", TARGET]
    return words + [f"--bin={program}" for program in sorted(programs)]


# Its lock file is needed: with newer dependencies it does not compile.
INSTALL_HTTPWG = ["cargo", "install", "--locked", "--debug", "--root", TARGET, "httpwg-cli@0.2.5"]


class Echo(Tool):
    """Tasks that call an echo server. Its fabric is what it runs over, and its count is in milliseconds."""

    has_server = False

    def command(self, end):
        words = [TARGET / "release" / self.test, "--over", self.fabric, "--size", self.size]
        return words + ["--milliseconds", self.count, *self.flags.split()]

    def describe(self):
        return super().describe().replace(f"{TARGET}/release/", "")

    figures = Verbline.figures


class RoundTrip(Verbline):
    """A ping-pong, which reports half of its round trip."""

    def figures(self, output):
        return {LATENCY: 2 * super().figures(output)[LATENCY]}


def conformance(over, address, only=""):
    """Runs httpwg's HTTP/2 cases against hyper. Gives the names of those that pass and of those that fail."""
    command = [TARGET / "release" / "h2-server", "--over", over, "--address", f"{address}:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            dial = ["--address", server.stdout.readline().strip(), "--connect-timeout", "10000"]
            suite = subprocess.run(
                [HTTPWG, *dial, "--frame-timeout", "3000", "--filter", only], env={"SEQUENTIAL": "1"},
                stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        finally:
            server.kill()
    return [sorted(re.findall(f"Test {verdict}: (.*)", suite.stdout)) for verdict in ("passed", "failed")]
