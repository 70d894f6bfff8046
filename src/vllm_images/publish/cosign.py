"""Has cosign attach an image's SBOM and provenance, and sign it."""

import getpass
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_images import state, ui
from vllm_images.build.request import bad_option
from vllm_images.engine import Engine
from vllm_images.network import host_network, shared_bundle
from vllm_images.report import attestations
from vllm_tools.spec.errors import ToolError

# By these cosign finds a CI job's identity. Without one, it would wait for a login in a browser.
IDENTITIES = (
    "ACTIONS_ID_TOKEN_REQUEST_URL",
    "BUILDKITE_AGENT_ACCESS_TOKEN",
    "COSIGN_IDENTITY_TOKEN",
    "COSIGN_OIDC_PROVIDER",
    "SIGSTORE_ID_TOKEN",
)
# cosign reads each flag from a variable too, and ignores those of flags that its version lacks. cosign 3 would
# write a format that cosign 2 and most admission controllers do not find, and ask Sigstore for its settings.
_DEFAULTS = {"COSIGN_NEW_BUNDLE_FORMAT": "false", "COSIGN_USE_SIGNING_CONFIG": "false", "COSIGN_YES": "true"}
# Where Docker, Docker Desktop and rootless Docker keep each registry's CA.
_CERTIFICATES = ("/etc/docker/certs.d", "~/.docker/certs.d", "~/.config/docker/certs.d")


@dataclass(frozen=True)
class Cosign:
    key: str | None
    env: dict[str, str] = field(repr=False)
    public_key: str = ""

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            ["cosign", *arguments], env=self.env, input="", capture_output=True, text=True, errors="replace"
        )

    def _with_key(self, fix: str, command: str, *arguments: str) -> str:
        done = self._run(command, *([f"--key={self.key}"] if self.key else []), *arguments)
        if done.returncode:  # The last line repeats the error.
            said = done.stderr.partition("error during command execution")[0].strip() or done.stderr.strip()
            raise ToolError(f"`cosign {command}` failed:\n{said}", fix, code="sign-failed")
        return done.stdout

    def _reaching(self, engine: Engine, host: str) -> "Cosign":
        """With the engine's logins, and its CA for that registry."""
        theirs = [file for folder in _CERTIFICATES for file in Path(folder, host).expanduser().glob("*.crt")]
        trusted = [*filter(None, [host_network().ca_file]), *theirs]
        variables = {"SSL_CERT_FILE": str(shared_bundle(*trusted))} if trusted else {}
        if logins := engine.env.get("DOCKER_CONFIG"):
            variables["DOCKER_CONFIG"] = logins
        return replace(self, env=self.env | variables)

    def _has_attested(self, record: str, kind: str, pinned: str) -> bool:
        """cosign would add a second copy, and its --replace would remove those of other signers."""
        if not (self.key and state.recall(record, kind)):
            return False
        held = self._run("download", "attestation", f"--predicate-type={kind}", pinned)
        return not held.returncode and bool(held.stdout.strip())

    def sign(self, engine: Engine, pinned: str) -> None:
        """The signature comes last, so an image that has it has its attestations too."""
        host = pinned.partition("/")[0]
        cosign = self._reaching(engine, host)
        fix = (
            "Fix the error above, and publish again; no tag has moved. cosign uses the login of "
            f"`docker login {host}`, and the CA in SSL_CERT_FILE or in {_CERTIFICATES[0]}/{host}."
        )
        # As a flag, so that a cosign which no longer knows it fails, and does not use the log.
        log = f"--tlog-upload={self.env['COSIGN_TLOG_UPLOAD']}"
        with ui.step("Attaching the SBOM and the provenance"), tempfile.TemporaryDirectory() as folder:
            for kind, predicate in attestations(engine, pinned).items():
                record = f"published/{state.key(pinned, kind, self.public_key)}"
                if not cosign._has_attested(record, kind, pinned):
                    (file := Path(folder, f"{kind}.json")).write_text(json.dumps(predicate))
                    cosign._with_key(fix, "attest", log, f"--type={kind}", f"--predicate={file}", pinned)
                    state.remember(record, kind)
        with ui.step("Signing"):
            cosign._with_key(fix, "sign", log, pinned)


def ready(key: str | None) -> Cosign:
    """Find out before the build whether cosign can sign. With no key, it signs as the CI job."""
    if not shutil.which("cosign"):
        raise ToolError(
            "cosign signs the image, and is not on PATH.",
            "Install it with `apt-get install cosign` (Debian 13), `brew install cosign` or from conda-forge; "
            "see https://docs.sigstore.dev/cosign/system_config/installation/. Or add --unsigned.",
            code="no-cosign",
        )
    if key is None and not any(map(os.environ.get, IDENTITIES)):
        raise bad_option(
            "There is no --key, and no CI identity to sign with.",
            "Add --key with a file from `cosign generate-key-pair` or a KMS address, or add --unsigned. "
            "A GitHub job needs the permission `id-token: write`, and other CI systems set SIGSTORE_ID_TOKEN.",
        )
    if key == "":  # An unset secret must not turn into a signature in the public log.
        raise bad_option("--key is empty.", "Give it a key file or a KMS address.")
    # The transparency log is public and permanent. Only a signature without a key depends on it.
    env = _DEFAULTS | {"COSIGN_TLOG_UPLOAD": "false" if key else "true"} | dict(os.environ)
    if not key:
        return Cosign(None, env)
    if os.path.isfile(key) and "COSIGN_PASSWORD" not in env and sys.stdin.isatty():
        env["COSIGN_PASSWORD"] = getpass.getpass(f"Password of {key}: ")
    cosign = Cosign(key, env)
    fix = "Give --key the private key's file, with its password in COSIGN_PASSWORD, or a KMS key that you may use."
    return replace(cosign, public_key=cosign._with_key(fix, "public-key"))
