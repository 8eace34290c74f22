"""Points the bundled OpenSSL at the system's certificates, overriding its compiled-in path."""

import os

os.environ.setdefault("SSL_CERT_DIR", "/etc/ssl/certs")
