"""A stand-in for Sigstore's TUF repository, which Kyverno 1.17 reads even to check a plain key."""

import hashlib
import json
from base64 import b64encode
from contextlib import contextmanager

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from support.company_ca import make_ca
from support.loopback import answering


def _canonical(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _described(content):
    return {"length": len(content), "hashes": {"sha256": hashlib.sha256(content).hexdigest()}}


@contextmanager
def trust_root(public_key):
    """Yields the `tuf` of a Kyverno attestor. Nothing is checked against its keys, so any will do."""
    private = Ed25519PrivateKey.generate()
    key = {
        "keytype": "ed25519",
        "scheme": "ed25519",
        "keyval": {"public": private.public_key().public_bytes_raw().hex()},
    }
    key_id = hashlib.sha256(_canonical(key)).hexdigest()

    def signed(role, **fields):
        body = {
            "_type": role,
            "spec_version": "1.0",
            "version": 1,
            "expires": "2999-01-01T00:00:00Z",
            **fields,
        }
        signature = {"keyid": key_id, "sig": private.sign(_canonical(body)).hex()}
        return _canonical({"signed": body, "signatures": [signature]})

    targets = dict.fromkeys(("rekor.pub", "ctfe.pub"), public_key.encode()) | {
        "fulcio_v1.crt.pem": make_ca()[0].encode(),
        "trusted_root.json": _canonical(
            {"mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1"}
        ),
    }
    roles = {
        role: {"keyids": [key_id], "threshold": 1} for role in ("root", "targets", "snapshot", "timestamp")
    }
    root = signed("root", keys={key_id: key}, roles=roles, consistent_snapshot=False)
    files = {f"targets/{name}": content for name, content in targets.items()} | {"1.root.json": root}
    files["targets.json"] = signed(
        "targets", targets={name: _described(each) for name, each in targets.items()}
    )
    for role, name in (("snapshot", "targets.json"), ("timestamp", "snapshot.json")):
        files[f"{role}.json"] = signed(role, meta={name: _described(files[name]) | {"version": 1}})
    with answering({f"/{name}": (200, {}, content) for name, content in files.items()}) as server:
        yield {"mirror": server.url, "root": {"data": b64encode(root).decode()}}
