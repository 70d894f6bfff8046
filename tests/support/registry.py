"""Debian's docker-registry on loopback, and a builder that is not the client's engine."""

import json
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from support.containers import free_port, wait_for
from support.fetched import from_debian

MANIFESTS = "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"
MAGIC = {b"\x28\xb5\x2f\xfd": "zstd", b"\x1f\x8b\x08\x00": "gzip"}

LOGIN = ("tester", "open-sesame")
# The registry takes only bcrypt.
_HTPASSWD = "tester:$2b$04$aaaaaaaaaaaaaaaaaaaaaemmOPvbtCdknsEoQJkOAZfqyNkWH3fVy\n"


@dataclass
class Registry:
    address: str
    http: httpx.Client
    folder: Path

    def stored_bytes(self):
        return sum(file.stat().st_size for file in self.folder.glob("blobs/**/data"))

    def remove_names(self, engine):
        """An image whose tag has moved on is still kept by its digest's name."""
        listed = engine.run(
            "images", "--digests", "--format={{.Repository}}:{{.Tag}} {{.Repository}}@{{.Digest}}"
        )
        ours = [name for name in listed.stdout.split() if name.startswith(f"{self.address}/")]
        engine.run("rmi", *(name for name in ours if "<none>" not in name), check=False)

    def digest(self, image):
        """None if the registry has no such tag."""
        try:
            return self.manifest(image).headers["Docker-Content-Digest"]
        except httpx.HTTPStatusError as error:
            assert error.response.status_code == httpx.codes.NOT_FOUND
            return None

    def manifest(self, image):
        name, _, tag = image.removeprefix(f"{self.address}/").partition(":")
        return self.http.get(f"/v2/{name}/manifests/{tag}", headers={"Accept": MANIFESTS}).raise_for_status()

    def compressions(self, image):
        """Each kind of layer in the image: its media type, and what its first bytes say that it is."""
        name = image.removeprefix(f"{self.address}/").partition(":")[0]
        kinds = set()
        for layer in self.manifest(image).json()["layers"]:
            start = self.http.get(f"/v2/{name}/blobs/{layer['digest']}", headers={"Range": "bytes=0-3"})
            kinds.add((layer["mediaType"], MAGIC.get(start.content)))
        return kinds


@contextmanager
def loopback_registry(folder, pem=None):
    """Plain HTTP, which Docker accepts from loopback. With a key and certificate in `pem`, TLS and LOGIN."""
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "blobs")}},
        "http": {"addr": address},
    }
    client = {"base_url": f"http://{address}"}
    if pem:
        (folder / "htpasswd").write_text(_HTPASSWD)
        settings["http"]["tls"] = {"certificate": str(pem), "key": str(pem)}
        settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
        client = {
            "base_url": f"https://{address}",
            "auth": LOGIN,
            "verify": ssl.create_default_context(cafile=pem),
        }
    command = [from_debian("docker-registry"), "serve", folder / "config.yml"]
    (folder / "config.yml").write_text(json.dumps(settings))

    def answers():
        assert process.poll() is None, (folder / "log").read_text()
        try:
            return http.get("/v2/").is_success
        except httpx.TransportError:
            return False

    with (
        (folder / "log").open("w") as log,
        httpx.Client(**client, trust_env=False, timeout=60) as http,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            wait_for(answers, 60, "the registry")
            yield Registry(address, http, folder)
        finally:
            process.terminate()


@contextmanager
def remote_builder(client, worker, socket):
    """A builder of `client` with buildx's remote driver. Debian has no buildkitd, so `worker`'s BuildKit serves."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            dial = worker.command("buildx", "dial-stdio", "--progress=quiet")
            subprocess.run(
                dial, env=worker.env, stdin=self.request, stdout=self.request, stderr=subprocess.DEVNULL
            )

    with socketserver.ThreadingUnixStreamServer(str(socket), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield client.run("buildx", "create", "--driver=remote", f"unix://{socket}").stdout.strip()
        finally:
            server.shutdown()
