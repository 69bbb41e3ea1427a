"""Running both ends of a tool: on this machine, or with its server on another."""

import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from rows import all_rows
from tools import LOOPBACK, End

# The version of the lines that two hosts trade.
PROTOCOL = 1
PATIENCE = 120


class Failure(Exception):
    """Something could not be measured, and why."""


def is_emulated(device):
    return device is None or device.startswith("rxe")


def two_cpus():
    """Two CPUs of different cores, if this process may use such."""

    def core(cpu):
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return path.read_text() if path.exists() else cpu

    cpus = sorted(os.sched_getaffinity(0))
    return cpus[0], next((cpu for cpu in cpus if core(cpu) != core(cpus[0])), cpus[-1])


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def is_listening(port):
    tables = [Path("/proc/net/tcp"), Path("/proc/net/tcp6")]
    return any(f":{port:04X} 0000" in table.read_text() for table in tables if table.exists())


class Process:
    """One end of a tool. Leaving its `with` block kills it."""

    def __init__(self, tool, end):
        command = [str(word) for word in tool.command(end)]
        cpus = {two_cpus()[end.is_server]} if tool.has_server else os.sched_getaffinity(0)
        self.name, self.log = Path(command[0]).name, tempfile.TemporaryFile("w+")
        try:
            self.child = subprocess.Popen(
                command, env={**os.environ, **tool.environment()}, stdout=self.log,
                stderr=subprocess.STDOUT, preexec_fn=lambda: os.sched_setaffinity(0, cpus))
        except OSError as error:
            raise Failure(f"cannot start {self.name}: {error.strerror}") from error

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.kill()
        self.child.wait()
        self.log.close()

    def output(self):
        """Waits for its end. A wait with a time limit would poll, and disturb the measuring."""
        limit = threading.Timer(PATIENCE, self.child.kill)
        limit.start()
        try:
            status = self.child.wait()
        finally:
            limit.cancel()
        self.log.seek(0)
        output = self.log.read()
        if status != 0:
            last_words = " ".join(output.strip().splitlines()[-2:])
            raise Failure(f"{self.name} ended with status {status}: {last_words}")
        return output


@contextmanager
def server(tool, device, address):
    """Gives the port of the tool's server once that listens."""
    port = free_port()
    if not tool.has_server:
        yield port
        return
    with Process(tool, End(port, device, True, address)) as process:
        deadline = time.monotonic() + PATIENCE
        while not is_listening(port):
            if process.child.poll() is not None or time.monotonic() > deadline:
                process.output()
                raise Failure(f"{process.name} did not listen")
            time.sleep(0.02)
        yield port
        if tool.server_ends_by_itself:
            process.output()


def client(tool, end):
    with Process(tool, end) as process:
        output = process.output()
    try:
        return tool.figures(output)
    except (IndexError, KeyError, StopIteration, ValueError) as error:
        raise Failure(f"{process.name} printed no result: {output[-200:]!r}") from error


@contextmanager
def impaired_links(tool):
    if tool.needs_vm and "SOFTROCE_VM" not in os.environ:
        raise Failure("it runs only on the virtual machine's own links")
    links = tool.set_up()
    for link, impairment in links.items():
        subprocess.run(f"tc qdisc add dev {link} root netem limit 100000 {impairment}".split(), check=True)
    try:
        yield
    finally:
        for link in links:
            subprocess.run(f"tc qdisc del dev {link} root".split(), check=True)


class OneHost:
    def __init__(self, device=None, server_device=None):
        self.device, self.server_device = device, server_device or device

    def run(self, tool, _row=None):
        with impaired_links(tool), server(tool, self.server_device, LOOPBACK) as port:
            return client(tool, End(port, self.device, False, LOOPBACK))


class TwoHosts:
    """The client's side. It names a row and a tool, so the other host runs only its own commands."""

    def __init__(self, device, host, port):
        self.device, self.host = device, host
        try:
            self.stream = socket.create_connection((host, port), 2 * PATIENCE).makefile("rw")
        except OSError as error:
            raise Failure(f"cannot reach `scripts/compare --serve` on {host}: {error}") from error

    def run(self, tool, row):
        tell(self.stream, row=row.name, tool=row.tools().index(tool), emulated=is_emulated(self.device))
        answer = hear(self.stream)
        if answer is None or "port" not in answer:
            raise Failure(f"{self.host}: {answer['failure'] if answer else 'it hung up'}")
        try:
            return client(tool, End(int(answer["port"]), self.device, False, self.host))
        finally:
            tell(self.stream, done=True)


def serve(device, address, port):
    """The other host's side: it starts servers for one client, until that leaves."""
    with socket.create_server((address or "", port)) as listener:
        print(f"Waiting on port {port}. On the other host: scripts/compare --host THIS_HOST", flush=True)
        stream = listener.accept()[0].makefile("rw")
    while (request := hear(stream)) is not None:
        try:
            row = all_rows(request["emulated"])[request["row"]]
            tool = row.tools()[request["tool"]]
        except (IndexError, KeyError, TypeError) as error:
            raise Failure("the other host asked for an unknown run: use one version on both") from error
        has_answered = False
        try:
            with server(tool, device, address) as tool_port:
                tell(stream, port=tool_port)
                has_answered = True
                hear(stream)
        except Failure as failure:
            print(f"{row.name}: {failure}", flush=True)
            if not has_answered:
                tell(stream, failure=str(failure))


def tell(stream, **fields):
    print(json.dumps({"protocol": PROTOCOL, **fields}), file=stream, flush=True)


def hear(stream):
    """The next line, or None at the end."""
    line = stream.readline(4096)
    try:
        fields = json.loads(line) if line else None
        if fields is None or fields["protocol"] == PROTOCOL:
            return fields
    except (KeyError, TypeError, ValueError):
        pass
    raise Failure("the other host does not speak this version of scripts/compare")
