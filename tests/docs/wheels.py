"""Downloads the wheels with which a test laptop can run the README's install command, since tests have no network."""

import shutil
import subprocess
import sys
import tomllib

from tests import installed

FOLDER = installed.FOLDER / "all-wheels"


def receipt():
    return FOLDER / installed.receipt().name


def download():
    if receipt().exists():
        return
    shutil.rmtree(FOLDER, ignore_errors=True)
    project = tomllib.loads((installed.CHECKOUT / "pyproject.toml").read_text())
    wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"], "uv"]
    flags = ["--quiet", "--dest", FOLDER, "--constraint", installed.PINS]
    subprocess.run([sys.executable, "-m", "pip", "download", *flags, *wanted], check=True, umask=0o022)
    receipt().touch()


if __name__ == "__main__":
    download()
