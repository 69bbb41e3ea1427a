"""Installs and finds UCX. Distributions package releases that are too old to be a fair peer."""

import os
import re
import shutil
import subprocess
import sys

VERSION = "1.22"


class Installation:
    """The UCX in `prefix` if there is one, else the one on the PATH."""

    def __init__(self, folder):
        self.prefix = folder / f"ucx-{VERSION}"

    def program(self, name):
        own = self.prefix / "bin" / name
        return own if own.exists() else name

    def install(self):
        """Does nothing if it is there already, or if micromamba is not."""
        is_installed = (self.prefix / "bin" / "ucx_perftest").exists()
        if is_installed or os.environ.get("VERBLINE_NO_INSTALL") or not shutil.which("micromamba"):
            return
        print(f"compare: installing UCX {VERSION} in {self.prefix}", file=sys.stderr)
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", self.prefix]
        subprocess.run([*create, "--channel", "conda-forge", f"ucx={VERSION}"], stdout=sys.stderr)

    def version(self):
        """Such as 1.22.0, or None if there is no UCX."""
        if not all(shutil.which(self.program(name)) for name in ("ucx_info", "ucx_perftest")):
            return None
        about = subprocess.run([self.program("ucx_info"), "-v"], capture_output=True, text=True)
        found = re.search(r"\d+\.\d+\.\d+", about.stdout)
        return found and found[0]
