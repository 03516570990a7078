"""Points editable installs and search paths at the folder that holds a job's own code."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from sky.agent.workdir import disk, python_hook
from sky.agent.workdir.work_folder import WorkFolder

_ENVIRONMENTS_IN_HOME = (
    "*",
    ".*",
    "*/envs/*",
    ".*/envs/*",
    "*envs/*",
    ".*envs/*",
    ".pyenv/versions/*",
    ".cache/pypoetry/virtualenvs/*",
    ".local/share/virtualenvs/*",
)
_ENVIRONMENTS_IN_WORK_FOLDER = ("*", ".*", "*/.venv", "*envs/*", ".pixi/envs/*")
_NAMED_ENVIRONMENT = re.compile(rb"([~/][\w./+-]*)/bin/\w")


class EditableInstalls:
    def __init__(self, work_folder: WorkFolder, home: str) -> None:
        self._work_folder, self._home = work_folder, home
        self._cluster = os.path.dirname(work_folder.path)
        self._path_fragments = (os.fsencode(os.path.basename(self._cluster)) + b"/", b"/sky_workdir")
        self._hook_folder = os.path.join(work_folder.records, "python")
        self._hook = os.path.join(self._hook_folder, "sitecustomize.py")

    def redirect(self, environment: dict[bytes, bytes], folder: str) -> dict[bytes, bytes]:
        """Returns the variables of a job whose code is in `folder`, with paths into other folders pointed there."""
        _write_if_different(self._hook, disk.read(python_hook.__file__))
        folders = python_hook.Folders(self._cluster, folder)
        redirected = {
            name: os.fsencode(":".join(map(folders.translate, os.fsdecode(value).split(":"))))
            for name, value in environment.items()
            if any(part in value for part in self._path_fragments)
        }
        search = [os.fsencode(self._hook_folder), *filter(None, [(environment | redirected).get(b"PYTHONPATH")])]
        ours = {b"PYTHONPATH": b":".join(search), python_hook.VARIABLE.encode(): os.fsencode(folder)}
        return environment | redirected | ours

    def add_to_environments(self, environment: dict[bytes, bytes], command: bytes) -> bool:
        """Adds the hook to Python environments that hold an editable install of this cluster's code.

        It then also serves jobs that set PYTHONPATH themselves, and jobs that began before any copy was made.
        Returns whether it changed an environment.
        """
        _write_if_different(self._hook, disk.read(python_hook.__file__))
        hook = ascii(self._hook)
        names = f"{{'__name__': 'sky_workdir_hook', '__file__': {hook}}}"
        run = f"(lambda file: (exec(file.read(), {names}), file.close()))(open({hook}))"
        line = f"import os; os.access({hook}, os.R_OK) and {run}\n"
        name = f"zz-sky-{os.path.basename(self._cluster)}.pth"  # Python reads these files in order of name.
        changed = False
        for prefix in set(self._prefixes(environment, command)):
            for packages in glob.glob(f"{glob.escape(prefix)}/lib/python3*/site-packages"):
                with suppress(OSError):  # PYTHONPATH still serves an environment that cannot be written.
                    if self._has_editable_install(packages):
                        changed |= _write_if_different(os.path.join(packages, name), line.encode())
        return changed

    def _prefixes(self, environment: dict[bytes, bytes], command: bytes) -> Iterator[str]:
        for top, patterns in (
            (self._home, _ENVIRONMENTS_IN_HOME),
            (self._work_folder.path, _ENVIRONMENTS_IN_WORK_FOLDER),
        ):
            for pattern in patterns:
                yield from glob.glob(os.path.join(glob.escape(top), pattern))
        with suppress(OSError):
            yield from map(os.fsdecode, disk.read(f"{self._home}/.conda/environments.txt").splitlines())
        for tools in environment.get(b"PATH", b"").split(b":"):
            yield os.fsdecode(os.path.dirname(tools))
        for named in _NAMED_ENVIRONMENT.findall(command):
            yield os.path.expanduser(os.fsdecode(named))

    def _has_editable_install(self, packages: str) -> bool:
        for name in os.listdir(packages):
            is_pointer = name.endswith(".pth") or (name.endswith(".py") and "editable" in name)
            if is_pointer and not name.startswith("zz-sky-"):
                content = disk.read(os.path.join(packages, name))
                if any(part in content for part in self._path_fragments):
                    return True
        return False


def _write_if_different(path: str, content: bytes) -> bool:
    with suppress(FileNotFoundError):
        if disk.read(path) == content:
            return False
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = f"{path}.{os.urandom(6).hex()}"  # No lock is held, so the name must be unique.
    with open(partial, "wb") as file:
        file.write(content)
    os.replace(partial, path)
    return True
