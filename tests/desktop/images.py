"""Builds and caches the disk of a Debian 12 guest for each desktop."""

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from desktops import BASE_PACKAGES, OWNER, PASSWORD, SECOND_USER

CACHE_DIRECTORY = user_cache_path("stillme-desktop-tests")
COMMON_FILES = {
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\nLABEL=payload /mnt ext4 ro,nofail 0 0\n",
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest\n",
    "etc/sudoers.d/owner": f"{OWNER} ALL=(ALL) NOPASSWD: ALL\n",
    # The test drives the guest through a root shell on the second serial port.
    "etc/systemd/system/driver.service": (
        "[Unit]\nAfter=local-fs.target\n[Service]\nExecStart=/bin/sh -c 'stty raw -echo; exec /bin/sh -s'\n"
        "StandardInput=tty\nTTYPath=/dev/ttyS1\nRestart=always\n[Install]\nWantedBy=multi-user.target\n"
    ),
}
POST_INSTALL_SCRIPT = f"""
for user in {OWNER} {SECOND_USER}; do
    useradd -M -s /bin/bash $user; echo $user:{PASSWORD} | chpasswd
    cp -r /etc/skel /home/$user; chown -R $user: /home/$user
done
systemctl enable driver.service
systemctl mask apt-daily.timer apt-daily-upgrade.timer man-db.timer e2scrub_reap.service
! command -v glib-compile-schemas || glib-compile-schemas /usr/share/glib-2.0/schemas
"""


def get_or_build_cached(name, inputs, build):
    """Returns the cache directory for `name` and `inputs`. If it is missing, `build` fills a new one."""
    directory = CACHE_DIRECTORY / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:10]}"
    if not directory.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        for stale_directory in CACHE_DIRECTORY.glob(f"{name}-*"):
            shutil.rmtree(stale_directory)
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as temporary_directory:
            (build_directory := Path(temporary_directory, "build")).mkdir()
            build(build_directory)
            build_directory.rename(directory)
    return directory


def create_disk_image(directory, image_path, size, label):
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-L", label, "-d", directory, image_path, size], check=True)


def build_guest_image(name, desktop):
    """Returns a directory with the guest's `disk`, `vmlinuz` and `initrd.img`."""

    def install_packages(directory):
        packages = ",".join([*BASE_PACKAGES.split(), *desktop.packages.split()])
        options = ["--variant=apt", f"--include={packages}", "--dpkgopt=force-unsafe-io"]
        subprocess.run(["mmdebstrap", *options, "bookworm", directory / "root"], check=True)

    def configure_system(directory):
        root = directory / "root"
        subprocess.run(["cp", "-a", packages_directory / "root", root], check=True)
        for path, text in (COMMON_FILES | desktop.files).items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)
        subprocess.run(["chroot", root, "sh", "-ec", POST_INSTALL_SCRIPT], check=True)
        for file_name in ("vmlinuz", "initrd.img"):
            shutil.copy(root / file_name, directory)
        create_disk_image(root, directory / "disk", "8G", "root")
        shutil.rmtree(root)

    packages_directory = get_or_build_cached(
        f"packages-{name}", (BASE_PACKAGES, desktop.packages), install_packages
    )
    return get_or_build_cached(
        f"disk-{name}",
        (packages_directory.name, COMMON_FILES, POST_INSTALL_SCRIPT, desktop.files),
        configure_system,
    )
