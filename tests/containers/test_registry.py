"""Pinning and reading images, against a real registry."""

import base64
import json
import platform

import pytest

from sky.model.errors import InvalidInputError, SkyError
from sky.model.images import RegistryLogin
from sky.remote.images.registry import RegistryUnreachableError, Repository
from tests.containers.registry import OTHER_ARCHITECTURE, OWN_ARCHITECTURE, PASSWORD, USERNAME, Registry, digest_of

LOGIN = RegistryLogin(USERNAME, PASSWORD, None)


@pytest.fixture(scope="module", params=["basic", "token"])
def private(request, _needs_registry):
    with Registry(login=request.param) as registry:
        yield registry


@pytest.fixture(scope="module")
def public(_needs_registry):
    with Registry() as registry:
        yield registry


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")


def content_of(repository):
    return [b"".join(repository.read(layer)) for layer in repository.pin().variants[platform.machine()].layers]


def test_an_index_is_pinned_for_each_cpu_and_the_pin_outlives_the_tag(public):
    architectures = ("unknown", OTHER_ARCHITECTURE, OWN_ARCHITECTURE, "s390x")
    name = public.push("a/b:1", [b"low", b"high"], env=["A=1"], user="app", architectures=architectures)
    image = Repository(name, None).pin()
    own = image.variants[platform.machine()]
    assert sorted(image.variants) == ["aarch64", "x86_64"] and (own.env, own.user) == (("A=1",), "app")
    public.push("a/b:1", [b"moved"])
    assert content_of(Repository(name, None)) == [b"moved"]
    assert content_of(Repository(str(image), None)) == [b"low", b"high"]


@pytest.mark.parametrize("entrypoint", [[], ["serve", "--all"]])
def test_an_images_entrypoint_is_read(public, entrypoint):
    name = public.push("server:1", [b"x"], entrypoint=entrypoint, architectures=(OTHER_ARCHITECTURE, OWN_ARCHITECTURE))
    assert Repository(name, None).entrypoint(platform.machine()) == entrypoint


def test_what_is_missing_foreign_or_altered_is_refused(public):
    with pytest.raises(InvalidInputError, match=r"has no image .*none:1.*Check the name"):
        Repository(f"{public.host}/none:1", None).pin()
    with pytest.raises(InvalidInputError, match="no image for Linux on x86-64 or aarch64"):
        Repository(public.push("foreign", [], architectures=("s390x",)), None).pin()
    name = public.push("altered", [b"x"], env=["ALTERED=no"])
    config = {"architecture": OWN_ARCHITECTURE, "os": "linux", "config": {"Env": ["ALTERED=no"], "User": ""}}
    stored = public.stored(json.dumps(config).encode())
    stored.write_text(stored.read_text().replace("=no", "=so"))
    with pytest.raises(SkyError, match="does not match its digest"):
        Repository(name, None).pin()
    with pytest.raises(RegistryUnreachableError, match=r"Connection refused.*network"):
        Repository("127.0.0.1:1/a", None).pin()


def test_a_private_image_needs_the_right_login(private):
    name = private.push("team/secret", [b"content"])
    assert content_of(Repository(name, LOGIN)) == [b"content"]
    with pytest.raises(InvalidInputError, match=r"no public image.*docker login.*SKYPILOT_DOCKER_USERNAME"):
        Repository(name, None).pin()
    with pytest.raises(InvalidInputError, match=f"refuses .* to {USERNAME}") as error:
        Repository(name, RegistryLogin(USERNAME, "hunter2", private.host)).pin()
    assert "hunter2" not in str(error.value)


def test_a_login_is_not_sent_to_another_registry(private):
    with pytest.raises(InvalidInputError, match="no public image"):
        Repository(private.push("team/secret", [b"content"]), RegistryLogin(USERNAME, PASSWORD, "other.test")).pin()


@pytest.mark.parametrize("by_helper", [False, True])
def test_what_docker_login_stored_is_used(private, tmp_path, monkeypatch, by_helper):
    stored = {"auths": {private.host: {"auth": base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()}}}
    helper = tmp_path / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': USERNAME, 'Secret': PASSWORD})}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / ".docker").mkdir()
    (tmp_path / ".docker/config.json").write_text(json.dumps({"credsStore": "test"} if by_helper else stored))
    assert content_of(Repository(private.push("team/secret", [b"content"]), None)) == [b"content"]


def test_a_certificate_must_be_trusted(_needs_registry, monkeypatch):
    with Registry(tls=True) as registry:
        name = registry.push("a", [b"content"])
        with pytest.raises(SkyError, match=r"not trusted.*REQUESTS_CA_BUNDLE"):
            Repository(name, None).pin()
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(registry.certificate))
        [layer] = Repository(name, None).pin().variants[platform.machine()].layers
        assert layer.digest == digest_of(b"content")


def test_a_head_may_get_a_token_but_never_the_password(private):
    repository = Repository(private.push("team/secret", [b"content"]), LOGIN)
    download = repository.download_of(repository.pin().variants[platform.machine()].layers[0])
    assert download is None if private.login == "basic" else download[1].startswith("Bearer ")
