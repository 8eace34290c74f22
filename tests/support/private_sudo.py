"""The real sudo with private accounts, sudoers, PAM files and /run, in a mount namespace. It needs root."""

import os
import shutil
import subprocess
from pathlib import Path

from harness import EXECUTABLE, WAIT_TIMEOUT_SECONDS, run_process

RECIPES_DIRECTORY = Path(__file__).parents[2] / "docs/recipes"
USER_NAME, USER_ID, PASSWORD, PROMPT = "owner", 54321, "open sesame", "PASSWORD:"
# The capability lets the user run an interpreter in root's home directory, also after a seteuid.
AS_USER = [
    *("setpriv", f"--reuid={USER_ID}", f"--regid={USER_ID}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search", "--securebits=+no_setuid_fixup"),
]
PAM_RULES = """auth [success=1 default=ignore] pam_unix.so nodelay
auth requisite pam_deny.so
auth required pam_permit.so
account required pam_unix.so
# As SSSD adds it. No later account rule runs for a local user.
account sufficient pam_localuser.so
session required pam_permit.so
"""


class PrivateSudo:
    def __init__(self, directory):
        self.directory = directory
        for name in ("etc/pam.d", "run", "usr/local/bin", "usr/local/sbin"):
            (directory / name).mkdir(parents=True)
        password_hash = run_process("openssl", "passwd", "-6", PASSWORD, check=True).stdout.strip()
        self._files = {
            "etc/passwd": "".join(
                f"{name}:x:{user_id}:{user_id}::{directory}:/bin/sh\n"
                for name, user_id in (("root", 0), (USER_NAME, USER_ID))
            ),
            "etc/shadow": f"root:*:20000::::::\n{USER_NAME}:{password_hash}:20000::::::\n",
            "etc/sudoers": f"""Defaults !fqdn, !syslog, !use_pty, passwd_tries=1, passprompt="{PROMPT}"
                Defaults env_keep="XDG_RUNTIME_DIR PYTHONPYCACHEPREFIX", secure_path=/usr/bin:/bin
                ALL ALL=(ALL) ALL, NOPASSWD: /usr/bin/whoami\n""",
        }
        for name, text in self._files.items():
            (directory / name).write_text(text)
        (directory / "etc/sudoers").chmod(0o440)
        self.pam_file = directory / "etc/pam.d/sudo"
        self.pam_file.write_text(PAM_RULES)

    def install_recipe(self):
        """Follows the instructions at the top of the recipe."""
        script = shutil.copy(
            RECIPES_DIRECTORY / "sudo-check", self.directory / "usr/local/sbin/stillme-sudo-check"
        )
        lines = [line.lstrip("# ") for line in script.read_text().splitlines(True) if "pam_exec.so" in line]
        self.pam_file.write_text("".join(lines) + PAM_RULES)

    def record_check(self):
        """Installs a `stillme` that replays the current result, since the recipe drops the capability."""
        result = run_process(EXECUTABLE, "check", "--json")
        program = self.directory / "usr/local/bin/stillme"
        program.write_text(f"#!/bin/sh\ncat <<'END'\n{result.stdout}END\nexit {result.returncode}\n")
        program.chmod(0o755)

    def run_as_user(self, *command, **options):
        """Returns the finished process, with its two output streams merged."""
        names = [*self._files, "etc/pam.d", "run", "usr/local/bin", "usr/local/sbin"]
        mounts = "".join(f'mount --bind "$0/{name}" /{name}\n' for name in names)
        return subprocess.run(
            ["unshare", "-m", "sh", "-ec", f'{mounts}exec "$@"', self.directory, *AS_USER, *command],
            env=os.environ | {"PATH": "/usr/local/bin:/usr/bin:/bin", "LC_ALL": "C"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=WAIT_TIMEOUT_SECONDS,
            **options,
        )
