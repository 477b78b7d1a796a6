"""A certificate authority for tests, with server and client certificates."""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


@dataclass(frozen=True)
class Identity:
    """A certificate and its private key, as PEM text."""

    certificate: str
    key: str

    def save(self, folder, name):
        """Write both to files, and return their paths."""
        certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
        certificate.write_text(self.certificate)
        key.touch(mode=0o600)
        key.write_text(self.key)
        return certificate, key


class Certificates:
    """A new `authority`, and a `server` identity that it signed for `hosts`."""

    def __init__(self, hosts=("localhost", "127.0.0.1")):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name("Test authority")
        signing_only = x509.KeyUsage(*[False] * 5, True, True, False, False)
        self.authority = self._issue(self._name, self._key, x509.BasicConstraints(True, None), signing_only)
        self.server = self._leaf(hosts[0], x509.SubjectAlternativeName([_host(host) for host in hosts]))

    def client(self, user):
        """An identity for that database role."""
        return self._leaf(user)

    def _leaf(self, name, *extensions):
        key = ec.generate_private_key(ec.SECP256R1())
        return self._issue(_name(name), key, x509.BasicConstraints(False, None), *extensions)

    def _issue(self, subject, key, *extensions):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=1),
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        pem = serialization.Encoding.PEM
        return Identity(
            builder.sign(self._key, hashes.SHA256()).public_bytes(pem).decode(),
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode(),
        )


def _name(common_name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def _host(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
