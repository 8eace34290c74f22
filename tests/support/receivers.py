"""Real Mosquitto, rsyslog and Prometheus servers, and an HTTPS receiver, on the loopback interface."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import IPv4Address
from urllib.parse import urlencode
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

import yaml

from harness import wait_until
from stillme.collectors.phone.invitation import ensure_certificate


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch_url(url, context=None):
    with build_opener(ProxyHandler({}), HTTPSHandler(context=context)).open(url, timeout=10) as response:
        return response.read().decode()


def create_server_certificate(directory, name="tls"):
    files = directory / f"{name}.crt", directory / f"{name}.key"
    ensure_certificate(*files, [IPv4Address("127.0.0.1")])
    return files


def create_client_certificate(directory, name):
    files = directory / f"{name}.crt", directory / f"{name}.key"
    options = (
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        f"/CN={name}",
    )
    subprocess.run(
        ["openssl", "req", *options, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True
    )
    return {"certificate_file": files[0], "key_file": files[1]}


def write_config_file(home, *outputs, **settings):
    home.mkdir(exist_ok=True)
    document = json.loads(json.dumps({"outputs": outputs, **settings}, default=str))
    (home / "config.yaml").write_text(yaml.safe_dump(document))


class ServerProcess:
    """A context manager that runs `command`. Entering it again restarts the server on the same port."""

    command = ()

    def __init__(self):
        self.port = find_free_port()

    def __enter__(self):
        program, *arguments = map(str, self.command)
        executable = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
        self.process = subprocess.Popen([executable, *arguments], stderr=subprocess.DEVNULL)
        wait_until(self._is_listening)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _is_listening(self):
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


class Mosquitto(ServerProcess):
    def __init__(self, directory, *options):
        super().__init__()
        lines = [*(["user root"] if os.geteuid() == 0 else []), f"listener {self.port} 127.0.0.1", *options]
        (directory / "mosquitto.conf").write_text("\n".join(lines) + "\n")
        self.command = ("mosquitto", "-c", directory / "mosquitto.conf")


class Rsyslog(ServerProcess):
    """Listens on UDP and on TCP or TLS, and logs the parsed properties of each message as JSON."""

    def __init__(self, directory, tls_files=None, client_ca_file=None):
        super().__init__()
        self._log_path = directory / "syslog.jsonl"
        property_names = (
            "pri",
            "protocol-version",
            "hostname",
            "app-name",
            "msgid",
            "structured-data",
            "msg",
        )
        properties = ' constant(value=",") '.join(
            f'property(name="{name}" format="jsonf")' for name in property_names
        )
        tls_parameters = ""
        if tls_files:
            tls_paths = {
                "CAFile": client_ca_file or tls_files[0],
                "CertFile": tls_files[0],
                "KeyFile": tls_files[1],
            }
            tls_parameters = " ".join(
                f'defaultNetstreamDriver{key}="{path}"' for key, path in tls_paths.items()
            )
        auth_mode = "x509/certvalid" if client_ca_file else "anon"
        driver_parameters = (
            f'streamDriver.name="gtls" streamDriver.mode="1" streamDriver.authMode="{auth_mode}"'
            if tls_files
            else ""
        )
        (directory / "rsyslog.conf").write_text(f"""
            global(workDirectory="{directory}" {tls_parameters})
            module(load="imudp") input(type="imudp" address="127.0.0.1" port="{self.port}")
            module(load="imtcp" {driver_parameters})
            input(type="imtcp" address="127.0.0.1" port="{self.port}")
            template(name="properties" type="list")
                {{ constant(value="{{") {properties} constant(value="}}\\n") }}
            if $app-name == "stillme" then action(type="omfile" file="{self._log_path}" template="properties")
        """)
        # Run a copy, since an AppArmor profile may confine the original to system directories.
        program = shutil.copy(shutil.which("rsyslogd", path="/usr/sbin:/sbin"), directory)
        self.command = (program, "-n", "-iNONE", "-f", directory / "rsyslog.conf")

    def read_messages(self):
        text = self._log_path.read_text() if self._log_path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]


class Prometheus(ServerProcess):
    def __init__(self, directory, target, rules):
        super().__init__()
        job = {"job_name": "stillme", "static_configs": [{"targets": [target]}]}
        intervals = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        settings = {"global": intervals, "rule_files": [str(rules)], "scrape_configs": [job]}
        (directory / "prometheus.yml").write_text(yaml.safe_dump(settings))
        self.command = (
            "prometheus",
            f"--config.file={directory}/prometheus.yml",
            f"--storage.tsdb.path={directory}/series",
            f"--web.listen-address=127.0.0.1:{self.port}",
        )

    def run_query(self, expression):
        url = f"http://127.0.0.1:{self.port}/api/v1/query?{urlencode({'query': expression})}"
        return json.loads(fetch_url(url))["data"]["result"]

    def _is_listening(self):
        with suppress(OSError):
            return fetch_url(f"http://127.0.0.1:{self.port}/-/ready")
        return False


class WebReceiver:
    """An HTTPS server that records each POST in `requests`, as (path, headers, body).

    `response` is (status, body, headers), or a function that returns that for a request body.
    `accepted_requests` holds the requests that received a 2xx status.
    """

    def __init__(self, tls_files):
        self.port, self._tls_files = find_free_port(), tls_files
        self.url = f"https://127.0.0.1:{self.port}/in?team=blue"
        self.response, self.requests, self.accepted_requests = (202, b"", {}), [], []

    def __enter__(self):
        receiver = self

        class RequestHandler(BaseHTTPRequestHandler):
            disable_nagle_algorithm = True

            def do_POST(self):
                request = self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))
                response = receiver.response
                status, body, headers = response(request[2]) if callable(response) else response
                receiver.requests.append(request)
                if status < 300:
                    receiver.accepted_requests.append(request)
                self.send_response(status)
                for header in {"Content-Length": len(body), **headers}.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self._tls_files)
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), RequestHandler)
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
