"""Opt-in entries by which plain `ssh CLUSTER`, and so an editor, reaches a cluster's nodes."""

import os
import subprocess
from collections.abc import Iterator

from sky.common.atomic import write_private
from sky.model.cluster import Cluster, Login
from sky.model.errors import SkyError
from sky.state import home
from sky.state.lookup import live_clusters

# An entry gives the host another name, so it must repeat these settings from the user's own configuration.
_CARRIED_OVER = ("hostname", "user", "port", "identityfile", "proxyjump", "proxycommand", "hostkeyalias")


def entries_path() -> str:
    return os.path.join(home.home(), "ssh_config")


def entries() -> str:
    return "".join(entry for cluster in live_clusters() for entry in _entries_of(cluster))


def write_entries() -> None:
    home.folder()
    text = f"# sky writes this file anew whenever a cluster starts or ends.\n{entries()}"
    write_private(entries_path(), os.fsencode(text))


def update_entries() -> None:
    if os.path.exists(entries_path()):
        write_entries()


def install_entries() -> str:
    """Has the user's SSH configuration include ours. Returns its path."""
    write_entries()
    path, line = os.path.realpath(os.path.expanduser("~/.ssh/config")), f'Include "{entries_path()}"\n'.encode()
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with open(path, "a+b") as file:
        file.seek(0)
        theirs = file.read()
    if line not in theirs:
        write_private(path, line + theirs)  # It goes first, since after a Host line it would apply to that host alone.
    return path


def _entries_of(cluster: Cluster) -> Iterator[str]:
    for index, node in () if cluster.offer.in_allocation else cluster.nodes_by_id.items():
        name = f"{cluster.name}-worker{index}" if index else cluster.name
        if node.login and node.login.host != name and not node.login.namespace:
            yield "".join([f"Host {name}\n", *(f"  {line}\n" for line in _settings(node.login))])


def _settings(login: Login) -> list[str]:
    given = {
        "User": login.user,
        "Port": login.port,
        "IdentityFile": login.identity_file and f'"{login.identity_file}"',
        "ProxyJump": login.proxy_jump,
        "HostKeyAlias": login.host_key_alias,
    }
    options = [f"-o{key}={value}" for key, value in given.items() if value]
    try:
        resolved = subprocess.run(["ssh", "-G", *options, "--", login.host], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SkyError(f"Cannot ask `ssh` how it reaches {login}: {error}") from None
    pairs = (line.partition(" ")[::2] for line in resolved.stdout.splitlines())
    lines = [
        f'{key} "{value}"' if key == "identityfile" else f"{key} {value}"
        for key, value in pairs
        if key in _CARRIED_OVER and not (key == "identityfile" and _is_absent_default_key(value))
    ]
    return lines + [f'userknownhostsfile "{home.home()}/known_hosts"'] * bool(login.host_key_alias)


def _is_absent_default_key(path: str) -> bool:
    """ssh passes over a default key that is missing, but complains at every login once an entry names it."""
    return path.startswith("~/.ssh/id_") and not os.path.exists(os.path.expanduser(path))
