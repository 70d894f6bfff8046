"""Which HTTP clients of an image trust a private CA."""

import json
from pathlib import Path

import docker.types
import pytest

from support import tls_clients
from support.company_ca import make_ca
from support.examples import build_example

CA, SERVER = make_ca()
MOUNTED_CA = "/certificates/ca.pem"
EVERY_CLIENT = {*tls_clients.PROGRAMS, *tls_clients.LIBRARIES}
# It comes with the runai extra and with the test image.
IN_VLLM_OPENAI = EVERY_CLIENT - {"botocore"}


@pytest.fixture
def trusting(containers, tmp_path):
    """Gives the clients that trust the server, and those that do not."""
    tmp_path.chmod(0o755)
    for name, text in {"ca.pem": CA, "server.pem": SERVER}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o644)
    mount = docker.types.Mount("/certificates", str(tmp_path), "bind", read_only=True)
    program = Path(tls_clients.__file__).read_text()

    def run(image, **environment):
        result = containers.python(image, program, timeout=300, mounts=[mount], environment=environment)
        assert result.code == 0, result.output
        answers = json.loads(result.stdout)
        return {name for name in answers if answers[name]}, {name for name in answers if not answers[name]}

    return run


def test_every_client_trusts_a_ca_added_the_debian_way(containers, image, trusting):
    trust, refuse = trusting(build_example(containers, "ca", image, {"company-ca.crt": CA}))
    assert (IN_VLLM_OPENAI - trust, refuse) == (set(), set())


@pytest.mark.slow
def test_so_does_every_client_of_the_test_image(containers, test_image, trusting):
    trust, _ = trusting(build_example(containers, "ca", test_image, {"company-ca.crt": CA}))
    assert trust == EVERY_CLIENT


@pytest.mark.slow
def test_no_client_trusts_it_otherwise(image, trusting):
    trust, refuse = trusting(image)
    assert (trust, IN_VLLM_OPENAI - refuse) == (set(), set())


@pytest.mark.slow
def test_a_bundle_mounted_over_the_systems_is_trusted(containers, image, trusting):
    """A copy stands for the mount. Unlike update-ca-certificates, neither adds a link to /etc/ssl/certs."""
    replaced = containers.derive(image, "COPY --chmod=644 ca /etc/ssl/certs/ca-certificates.crt", {"ca": CA})
    trust, refuse = trusting(replaced)
    assert (IN_VLLM_OPENAI - trust, refuse) == (set(), set())


@pytest.mark.parametrize(
    ("variable", "clients"),
    [
        pytest.param(
            "SSL_CERT_FILE",
            "urllib httpx httpx2 aiohttp huggingface_hub hf_xet pip uv curl",
            marks=pytest.mark.slow,
        ),
        pytest.param("REQUESTS_CA_BUNDLE", "requests pip", marks=pytest.mark.slow),
        ("PIP_CERT", "pip"),
    ],
)
def test_a_variable_of_the_users_still_counts(image, trusting, variable, clients):
    assert trusting(image, CLIENTS=clients, **{variable: MOUNTED_CA}) == (set(clients.split()), set())
