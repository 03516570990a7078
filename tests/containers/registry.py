"""Debian's docker-registry, with an optional login, and what pushes images to it."""

import base64
import datetime
import hashlib
import json
import platform
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import bcrypt
import requests
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.bed import wait_for

USERNAME, PASSWORD = "reader", "p@ss w:rd"
OWN_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OTHER_ARCHITECTURE = "arm64" if OWN_ARCHITECTURE == "amd64" else "amd64"
_OCI = "application/vnd.oci.image"
WHY_NO_REGISTRY = None if shutil.which("docker-registry") else "needs docker-registry, which tests/run installs"


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Registry:
    """`login` is None, "basic" or "token". With tokens, anyone may read the repositories under public/."""

    def __init__(self, address="127.0.0.1", *, login=None, tls=False):
        self.folder = Path(tempfile.mkdtemp(prefix="sky-registry-"))
        with socket.create_server((address, 0)) as probe:
            self.host = f"{address}:{probe.getsockname()[1]}"
        self.certificate, self.login, self._token_server = self.folder / "certificate.pem", login, None
        self._url = f"{'https' if tls else 'http'}://{self.host}/v2"
        config = {"version": "0.1", "http": {"addr": self.host}}
        config["storage"] = {"filesystem": {"rootdirectory": str(self.folder / "data")}}
        if tls or login == "token":
            self._make_certificate(address)
        if tls:
            config["http"]["tls"] = {"certificate": str(self.certificate), "key": str(self.folder / "key.pem")}
        if login:
            config["auth"] = self._basic_login() if login == "basic" else self._token_login(address)
        (self.folder / "config.yml").write_text(yaml.safe_dump(config))
        with open(self.folder / "log", "w") as log:
            command = ["docker-registry", "serve", self.folder / "config.yml"]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env={"PATH": "/usr/bin"})
        wait_for(lambda: "listening on" in self._log(), what="the registry to listen")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def stop(self):
        self._process.kill()
        self._process.wait()
        if self._token_server:
            self._token_server.shutdown()
            self._token_server.server_close()

    def push(self, name, layers, *, env=(), user="", entrypoint=None, architectures=(OWN_ARCHITECTURE,)):
        """Returns the image's full name. Several architectures make an index, in which only ours gets `layers`."""
        repository, _, tag = name.partition(":")
        entries = []
        for architecture in architectures:
            own = layers if architecture == OWN_ARCHITECTURE else [b"not for this CPU"]
            described = {"architecture": architecture, "os": "unknown" if architecture == "unknown" else "linux"}
            settings = {"Env": list(env), "User": user} | ({"Entrypoint": entrypoint} if entrypoint else {})
            config = json.dumps(described | {"config": settings}).encode()
            manifest = {
                "config": self._put_blob(repository, config, "config.v1+json"),
                "layers": [self._put_blob(repository, layer, "layer.v1.tar+gzip") for layer in own],
            }
            entries.append(self._put_manifest(repository, tag, "manifest", manifest) | {"platform": described})
        if len(entries) > 1:
            self._put_manifest(repository, tag, "index", {"manifests": entries})
        return f"{self.host}/{name}"

    def downloads_of(self, layer):
        """Returns the address of each machine that has asked for the layer."""
        lines = (line for line in self._log().splitlines() if f'/blobs/{digest_of(layer)} HTTP/1.1" 200' in line)
        return [line.split()[0] for line in lines if '"GET ' in line]

    def stored(self, content):
        name = digest_of(content).removeprefix("sha256:")
        return self.folder / f"data/docker/registry/v2/blobs/sha256/{name[:2]}/{name}/data"

    def _log(self):
        return (self.folder / "log").read_text()

    def _send(self, method, repository, url, **options):
        headers = options.pop("headers", {})
        if self.login == "token":
            headers["Authorization"] = f"Bearer {self._token(repository, ['pull', 'push'])}"
        auth = (USERNAME, PASSWORD) if self.login == "basic" else None
        verify = str(self.certificate) if self._url.startswith("https") else False
        with requests.Session() as session:
            session.trust_env = False
            response = session.request(method, url, headers=headers, auth=auth, verify=verify, **options)
        assert response.ok, response.text
        return response

    def _put_blob(self, repository, content, kind):
        place = self._send("POST", repository, f"{self._url}/{repository}/blobs/uploads/").headers["Location"]
        self._send("PUT", repository, place, params={"digest": digest_of(content)}, data=content)
        return {"mediaType": f"{_OCI}.{kind}", "digest": digest_of(content), "size": len(content)}

    def _put_manifest(self, repository, tag, kind, fields):
        media_type = f"{_OCI}.{kind}.v1+json"
        content = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
        url = f"{self._url}/{repository}/manifests/{tag or 'latest'}"
        self._send("PUT", repository, url, data=content, headers={"Content-Type": media_type})
        return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}

    def _make_certificate(self, address):
        self._key = rsa.generate_private_key(65537, 2048)
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "registry")])
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(name, name, self._key.public_key(), 1, now - day, now + day)
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))]), False)
        self._signed = builder.sign(self._key, hashes.SHA256())
        pem = serialization.Encoding.PEM
        self.certificate.write_bytes(self._signed.public_bytes(pem))
        key = self._key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (self.folder / "key.pem").write_bytes(key)

    def _basic_login(self):
        hashed = bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()
        (self.folder / "htpasswd").write_text(f"{USERNAME}:{hashed}\n")
        return {"htpasswd": {"realm": "test", "path": str(self.folder / "htpasswd")}}

    def _token_login(self, address):
        registry, login = self, "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()

        class Tokens(BaseHTTPRequestHandler):
            def do_GET(self):
                repository = parse_qs(urlsplit(self.path).query)["scope"][0].split(":")[1]
                given = self.headers["Authorization"]
                actions = ["pull"] if given == login or repository.startswith("public/") else []
                self.send_response(200 if given in (None, login) else 401)
                self.end_headers()
                self.wfile.write(json.dumps({"token": registry._token(repository, actions)}).encode())

            def log_message(self, *_):
                pass

        self._token_server = ThreadingHTTPServer((address, 0), Tokens)
        threading.Thread(target=self._token_server.serve_forever, args=(0.02,), daemon=True).start()
        realm = f"http://{address}:{self._token_server.server_port}/token"
        return {"token": {"realm": realm, "service": "test", "issuer": "test", "rootcertbundle": str(self.certificate)}}

    def _token(self, repository, actions):
        """The registry checks this JSON Web Token itself."""

        def encoded(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        chain = [base64.b64encode(self._signed.public_bytes(serialization.Encoding.DER)).decode()]
        access = [{"type": "repository", "name": repository, "actions": actions}]
        claims = {"iss": "test", "aud": "test", "exp": int(time.time() + 300), "access": access}
        parts = ({"alg": "RS256", "typ": "JWT", "x5c": chain}, claims)
        body = b".".join(encoded(json.dumps(part).encode()) for part in parts)
        return (body + b"." + encoded(self._key.sign(body, padding.PKCS1v15(), hashes.SHA256()))).decode()
