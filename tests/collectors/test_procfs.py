import os
import shutil
import socket
import subprocess

import psutil
import pytest

from stillme.collectors import procfs


@pytest.fixture
def process(tmp_path):
    """A shell whose name contains the delimiters of /proc/PID/stat."""
    (executable := tmp_path / "a) Z (b").symlink_to(shutil.which("sh"))
    command = [executable, "-c", "echo; read _", "", "last"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"NAME": "a=b"}
    ) as shell:
        shell.stdout.readline()
        yield shell


def test_the_fields_of_a_running_process_are_parsed(process):
    pid = str(process.pid)
    assert pid in procfs.list_pids()
    assert procfs.process_exists(pid)
    assert procfs.read_process_name(pid) == "a) Z (b"
    assert procfs.read_arguments(pid) == list(map(str, process.args))
    assert procfs.read_environment(pid) == {"NAME": "a=b"}
    assert procfs.read_uids(pid) == (os.getuid(), os.geteuid())
    assert procfs.has_loaded_library(pid, "libc.so")
    assert not procfs.has_loaded_library(pid, "libpam.so")
    start_time = psutil.boot_time() + procfs.read_start_ticks(pid) / os.sysconf("SC_CLK_TCK")
    assert start_time == pytest.approx(psutil.Process(process.pid).create_time(), abs=1)


def test_an_exited_process_gives_empty_results(process):
    pid = str(process.pid)
    process.kill()
    # WNOWAIT leaves a zombie.
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert (procfs.read_process_name(pid), procfs.read_arguments(pid)) == (None, [])
    process.wait()
    assert not procfs.process_exists(pid)
    assert (procfs.read_start_ticks(pid), procfs.read_uids(pid), procfs.read_environment(pid)) == (
        None,
        (-1, -1),
        {},
    )


def test_the_owner_of_a_loopback_socket_is_found_by_both_ports():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        client_port, server_port = client.getsockname()[1], server.getsockname()[1]
        assert procfs.find_loopback_socket_uids(client_port, server_port) == {os.getuid()}
        assert procfs.find_loopback_socket_uids(client_port, client_port) == set()
