"""A client whose SKY_HOME is on NFS 3, where locks are a separate service that a server may lack."""

import pytest

pytestmark = pytest.mark.heavy
LOCK_SERVICE = "100021 4"
MAKE_DATABASE = "from sky.state.schema import transaction\nwith transaction(): pass"


def test_without_a_lock_daemon_a_mount_with_local_locks_works_and_any_other_is_refused(machines):
    server, client = machines
    server.run(f"rpcinfo -d {LOCK_SERVICE}; install -d -o ubuntu /srv/old", user="root")
    client.run("rpcbind && rpc.statd --no-notify", user="root")
    for locking in ("lock", "nolock"):
        options = f"vers=3,proto=tcp,addr={server.ip},nosharecache,{locking}"
        mount = f"mount --internal-only -t nfs -o {options} {server.ip}:/srv/old /tmp/{locking}"
        client.run(f"mkdir /tmp/{locking} && {mount}", user="root")

    def python(locking, *arguments):
        return client.run(f"export SKY_HOME=/tmp/{locking}/sky; {client.in_checkout(*arguments)}", check=False)

    assert python("nolock", "-c", MAKE_DATABASE).returncode == 0
    assert python("nolock", "-m", "sky", "status", "-o", "json").stdout.strip() == "[]"
    for command in (["status"], ["launch", "-y", "--infra", "local", "--", "true"]):
        refused = python("lock", "-m", "sky", *command)
        assert refused.returncode == 1
        assert "did not answer a lock request" in refused.stderr and "Set SKY_HOME" in refused.stderr
