"""A private CA, and a certificate that it has signed for a server on loopback."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def make_ca():
    """The CA's certificate, and the server's key with its certificate, as PEM text."""
    ca_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = x509.Name.from_rfc4514_string("CN=Example Company CA")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def sign(subject, key, *extensions):
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, now - day, now + day)
        # Python 3.13 verifies strictly, and wants both identifiers.
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        )
        for extension in (*identifiers, *extensions):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(PEM).decode()

    signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
    ca = sign(issuer, ca_key, x509.BasicConstraints(True, None), signs_certificates)
    address = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    server = sign(x509.Name.from_rfc4514_string("CN=test server"), server_key, address)
    key = server_key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return ca, key.decode() + server
