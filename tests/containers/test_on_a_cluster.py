"""Images and absolute mounts through the command line, on hosts with no root. The tests build on each other."""

import pytest

from tests.clusters import Cluster, job_id_in
from tests.containers.images import base_layer, layer
from tests.containers.registry import PASSWORD, USERNAME

TOP = layer({"opt/.wh.gone": "", "opt/old/.wh..wh..opq": "", "opt/old/new": "new"})
LOGIN = ("--secret", f"SKYPILOT_DOCKER_USERNAME={USERNAME}", "--secret", f"SKYPILOT_DOCKER_PASSWORD={PASSWORD}")


@pytest.fixture(scope="module")
def laptop(bed):
    with bed.add_client("laptop") as client:
        client.write("inputs/file", "mounted\n")
        client.write("mounts.yaml", "file_mounts: {/data: inputs, /etc/my.conf: inputs/file}\n")
        yield client


def use_pool(laptop, *hosts, **settings):
    laptop.write_config(
        {"ssh": {"lab": {"hosts": [host.name for host in hosts], "container_runtime": "view", **settings}}}
    )
    return Cluster(laptop, "lab", hosts)


class TestWithUserNamespaces:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, bed, laptop):
        with bed.add_host("box") as host:
            host.run(f"ip route add prohibit {bed.address}", user="root")  # It cannot reach the registry.
            yield use_pool(laptop, host)
            laptop.sky("down", "-y", "lab")

    def test_setup_and_later_jobs_find_mounts_that_the_host_does_not_get(self, cluster, laptop):
        laptop.write("plain.yaml", laptop.path("mounts.yaml").read_text() + "setup: cp /data/file /data/copy\n")
        launched = cluster.launch("plain.yaml", "--", "cat /data/copy /etc/my.conf; test -s /etc/passwd")
        assert launched.stdout == "mounted\nmounted\n" and "Only this cluster's jobs see /data" in launched.stderr
        assert cluster.exec("--", "echo result > /data/out; touch /lost", check=False).returncode == 100
        laptop.sky("cp", "lab:/data/out", "out")
        assert laptop.path("out").read_text() == "result\n"
        assert not cluster.head.path("/data").exists() and not cluster.head.path("/etc/my.conf").exists()

    def test_a_private_image_comes_through_the_client_and_setup_lasts(self, cluster, laptop, registry):
        image = registry.push(
            "team/app:1", [base_layer(), TOP], env=["A=image", "B=image"], architectures=("arm64", "amd64")
        )
        setup = "setup: sudo touch /installed; chown 5:5 /installed; echo 'export C=bashrc' >> ~/.bashrc"
        laptop.write(
            "image.yaml", f"resources: {{image_id: 'docker:{image}'}}\nfile_mounts: {{~/in: inputs}}\n{setup}\n"
        )
        launched = cluster.launch("image.yaml", *LOGIN, "--env", "B=task", "--", "id -un; echo $A $B $C; echo /opt/*/*")
        assert launched.stdout.split()[-5:] == ["root", "image", "task", "bashrc", "/opt/old/new"]
        assert "through this machine" in launched.stderr and cluster.head.ip not in registry.downloads_of(TOP)
        assert cluster.exec("--", "cat /installed ~/in/file /data/out; echo x > ~/saved").stdout == "mounted\nresult\n"
        laptop.sky("cp", "lab:~/saved", "saved")
        assert laptop.path("saved").read_text() == "x\n"

    def test_an_exec_keeps_the_pin_and_a_launch_sends_only_the_new_layer(self, cluster, registry):
        registry.push("team/app:1", [base_layer(), TOP, layer({"version": "2"})])
        done = cluster.exec("image.yaml", "--", "ls /installed")
        assert "@sha256:" in cluster.client.sky_json("show", "lab", str(job_id_in(done)))["image"]
        launched = cluster.launch("image.yaml", *LOGIN, "--", "cat /version /installed")
        assert launched.stdout.endswith("2") and "has changed" in launched.stderr
        assert "Pulled 1 of 3 layers" in launched.stderr

    def test_a_job_can_leave_the_container(self, cluster):
        assert cluster.exec("--image-id", "none", "--", "id -un").stdout == "ubuntu\n"
        assert cluster.exec("--", "id -un").stdout == "root\n"
        cluster.launch("--image-id", "none")
        assert cluster.exec("--", "id -un").stdout == "ubuntu\n"


def test_a_host_where_nothing_can_work_is_refused_before_anything_starts(bed, laptop):
    with bed.add_host("locked", user_namespaces=False, sudo=True) as host:
        cluster = use_pool(laptop, host)
        warnings = laptop.sky("validate", "mounts.yaml", "--infra", "ssh/lab")
        assert "Cannot mount at '/data'" in warnings.stderr and "`sudo: true`" in warnings.stderr
        for arguments in ("mounts.yaml", "--dryrun"), ("--image-id", "docker:any", "--", "true"):
            refused = cluster.launch(*arguments, check=False)
            assert refused.returncode == 1 and "An administrator can allow them with `echo user.max" in refused.stderr
        assert laptop.sky_json("status") == []


@pytest.mark.heavy
def test_sudo_makes_the_destinations_only_if_the_pool_allows_it(bed, laptop):
    # A test host shares `/` with the real machine, but has a /usr and an /etc of its own.
    laptop.write("sudo.yaml", "file_mounts: {/usr/data/in: inputs, /etc/my.conf: inputs/file}\n")
    with bed.add_host("locked", user_namespaces=False, sudo=True) as host:
        cluster = use_pool(laptop, host)
        cluster.launch()
        refused = cluster.launch("sudo.yaml", check=False)
        assert "sudo is not allowed" in refused.stderr and not host.path("/usr/data").exists()
        laptop.sky("down", "-y", "lab")
        use_pool(laptop, host, sudo=True)
        for content in ("mounted\n", "changed\n"):
            laptop.write("inputs/file", content)
            launched = cluster.launch("sudo.yaml", "--", "cat /usr/data/in/file /etc/my.conf; sudo id -u")
            assert launched.stdout == f"{content}{content}0\n" and "private view" not in launched.stderr
        assert host.run("stat -c %U /usr/data /etc").stdout.split() == ["ubuntu", "root"]
        laptop.sky("down", "-y", "lab")
        laptop.write("inputs/file", "mounted\n")


@pytest.mark.heavy
def test_a_head_that_reaches_the_registry_downloads_once_for_all_nodes_and_clusters(bed, laptop, registry):
    top = layer({"only-here": "shared"})
    image = registry.push("team/direct", [base_layer(), top])
    with bed.add_host("one") as one, bed.add_host("two") as two, bed.add_host("three", home=two) as three:
        cluster = use_pool(laptop, one, two, three)
        job = ("--image-id", f"docker:{image}", *LOGIN, "--num-nodes", "3", "--", "cat /only-here; echo")
        launched = cluster.launch(*job)
        assert launched.stdout.count("shared") == 3 and launched.stdout.count("unpacking") == 2
        assert "through this machine" not in launched.stderr
        laptop.sky("down", "-y", "lab")
        assert "Pulled" not in cluster.launch(*job).stderr
        assert [address for address in registry.downloads_of(top) if address != laptop.ip] == [one.ip]
        registry.stop()
        offline = cluster.launch(*job)
        assert offline.stdout.count("shared") == 3 and "uses the image that lab has" in offline.stderr
        laptop.sky("down", "-y", "lab")
        laptop.sky("clean", "lab", "--only", "images", "-y")
        assert [host.run("ls ~/.local/share/sky/images").stdout for host in (one, two)] == ["", ""]
