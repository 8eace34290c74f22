"""Pairs a phone, and provides the connection settings and TLS certificate for its app."""

import socket
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address, ip_network
from pathlib import Path

import ifaddr
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from ...config.files import write_atomically
from ...config.paths import Home
from ...config.settings import Settings
from ...models.core.errors import StillmeError
from . import pairing
from .broker import PrivateBroker, find_mosquitto

# The maximum that iOS accepts.
CERTIFICATE_VALIDITY_DAYS = 820
CERTIFICATE_RENEWAL_DAYS = 30


@dataclass(frozen=True)
class Invitation:
    """The connection settings for a newly paired phone's app: address, login, topic and certificate."""

    host: str
    other_hosts: list[str]
    port: int
    tls: bool
    username: str
    password: str
    topic: str
    certificate: str | None
    fingerprint: str | None

    @property
    def url(self) -> str:
        scheme = "mqtts" if self.tls else "mqtt"
        return f"{scheme}://{self.username}:{self.password}@{self.host}:{self.port}/{self.topic}"

    @property
    def advice(self) -> list[str]:
        """The remaining setup instructions, one item per app."""
        sensor_logger_advice = (
            "Sensor Logger: switch on Accelerometer, Gravity and Gyroscope at 50 or 100 Hz, and record."
        )
        if self.tls:
            return [
                f"{sensor_logger_advice} Trust the certificate on the phone first.",
                "SensorSpot cannot be configured to trust this certificate. To use it, or if the certificate "
                "is rejected, pair again without TLS (`--plain-tcp`), on a network that you trust.",
            ]
        return [
            sensor_logger_advice,
            "SensorSpot: choose TCP without SSL, the accelerometer and the gyroscope, and a sampling rate of "
            "20000 microseconds. It never reconnects, so press Connect again whenever stillme has restarted.",
        ]


def validate_invitation(
    settings: Settings, home: Home, name: str, listener: pairing.Listener
) -> list[IPv4Address]:
    """Checks that phone `name` can be paired, and returns the addresses it can use. Has no side effects."""
    if settings.phone.broker:
        raise StillmeError(
            "phone.broker names a broker of your own; create an account for the phone there instead"
        )
    find_mosquitto()
    pairing.validate_pairing(home, name, listener)
    _check_port_available(home, listener)
    return _list_reachable_addresses(IPv4Address(listener.address))


def create_invitation(settings: Settings, home: Home, name: str, listener: pairing.Listener) -> Invitation:
    """Pairs phone `name`, and returns the settings for its app."""
    hosts, broker = validate_invitation(settings, home, name, listener), PrivateBroker(home)
    fingerprint = (
        ensure_certificate(broker.certificate_file, broker.key_file, hosts) if listener.tls else None
    )
    return Invitation(
        host=str(hosts[0]),
        other_hosts=list(map(str, hosts[1:])),
        port=listener.port,
        tls=listener.tls,
        username=name,
        password=pairing.pair_phone(home, name, listener),
        topic=f"{pairing.TOPIC_ROOT}/{name}",
        certificate=str(broker.certificate_file) if listener.tls else None,
        fingerprint=fingerprint,
    )


def ensure_certificate(certificate_file: Path, key_file: Path, addresses: Collection[IPv4Address]) -> str:
    """Ensures that `certificate_file` is valid for `addresses`, and returns its SHA-256 fingerprint.

    An existing certificate is kept if possible, since phones may already trust it.
    """
    existing_addresses: set[IPv4Address] = set()
    if certificate_file.exists() and key_file.exists():
        existing = x509.load_pem_x509_certificate(certificate_file.read_bytes())
        alternative_names = existing.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        existing_addresses = {
            address
            for address in alternative_names.get_values_for_type(x509.IPAddress)
            if isinstance(address, IPv4Address)
        }
        remaining_validity = existing.not_valid_after_utc - datetime.now(UTC)
        if remaining_validity > timedelta(days=CERTIFICATE_RENEWAL_DAYS) and existing_addresses.issuperset(
            addresses
        ):
            return _compute_fingerprint(existing)
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = _create_self_signed_certificate(key, sorted(existing_addresses.union(addresses), key=str))
    write_atomically(key_file, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    write_atomically(certificate_file, certificate.public_bytes(Encoding.PEM))
    return _compute_fingerprint(certificate)


def _compute_fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex(":").upper()


def _create_self_signed_certificate(
    key: ec.EllipticCurvePrivateKey, addresses: Collection[IPv4Address]
) -> x509.Certificate:
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "stillme broker")])
    start_time = datetime.now(UTC) - timedelta(days=1)
    # Phones install only CA certificates. Name constraints limit this CA to `addresses`, and to no web site.
    permitted_names = [
        x509.DNSName("invalid"),
        *(x509.IPAddress(ip_network(address)) for address in addresses),
    ]
    enabled_usages = dict.fromkeys(("digital_signature", "key_cert_sign"), True)
    disabled_usages = dict.fromkeys(
        ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement"), False
    )
    return (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(start_time)
        .not_valid_after(start_time + timedelta(days=CERTIFICATE_VALIDITY_DAYS))
        .add_extension(x509.SubjectAlternativeName(map(x509.IPAddress, addresses)), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.NameConstraints(permitted_names, None), critical=True)
        .add_extension(
            x509.KeyUsage(
                **enabled_usages, **disabled_usages, crl_sign=False, encipher_only=False, decipher_only=False
            ),
            critical=True,
        )
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )


def _check_port_available(home: Home, listener: pairing.Listener) -> None:
    # The private broker may already be listening there, for another phone.
    if any(phone.listener == listener for phone in pairing.read_paired_phones(home).values()):
        return
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((listener.address, listener.port))
    except OSError as error:
        raise StillmeError(
            f"cannot listen on {listener.address}:{listener.port}: {error.strerror}; "
            "try another --port or --bind"
        ) from None


def _list_reachable_addresses(bind_address: IPv4Address) -> list[IPv4Address]:
    if not bind_address.is_unspecified:
        return [bind_address]
    addresses = (
        IPv4Address(entry.ip) for adapter in ifaddr.get_adapters() for entry in adapter.ips if entry.is_IPv4
    )
    if hosts := [address for address in addresses if not address.is_loopback and not address.is_link_local]:
        return hosts
    raise StillmeError("this computer has no IPv4 address that a phone can reach; connect it to a network")
