"""The tested desktops: their packages, configuration files, and commands to log in and lock the screen."""

from dataclasses import dataclass

OWNER, SECOND_USER, PASSWORD = "owner", "second", "quietriver"
BASE_PACKAGES = """linux-image-amd64 systemd systemd-sysv dbus dbus-user-session libpam-systemd udev
kmod login sudo procps acl kbd polkitd ca-certificates man-db xdg-utils fonts-dejavu-core libportaudio2"""
SCREENSAVER_CALL = (
    "dbus-send --print-reply --dest=org.{0}.ScreenSaver /org/{0}/ScreenSaver org.{0}.ScreenSaver"
)


def format_kde_locker_command(**settings):
    """Returns a shell command that applies `settings` to KDE's screen locker."""
    write_template = "kwriteconfig5 --file kscreenlockerrc --group Daemon --key {} {}; "
    reload_command = (
        "dbus-send --print-reply --dest=org.kde.screensaver /ScreenSaver org.kde.screensaver.configure"
    )
    return "".join(write_template.format(*setting) for setting in settings.items()) + reload_command


@dataclass(frozen=True)
class Desktop:
    packages: str
    files: dict[str, str]
    """Configuration files that log the owner in at boot and disable automatic locking."""
    ready_process: str
    """The name of a process that runs once the desktop is ready."""
    relogin_command: str
    lock_command: str
    """The command behind the desktop's lock shortcut."""
    is_wayland: bool = True
    grace_lock_command: str = ""
    """Locks the screen with a grace period, during which any input unlocks it."""
    grace_reset_command: str = "true"


DESKTOPS = {
    "sway": Desktop(
        "sway swaylock swayidle foot xwayland mako-notifier policykit-1-gnome adwaita-icon-theme",
        {
            "etc/systemd/system/getty@tty1.service.d/owner.conf": (
                f"[Service]\nExecStart=\nExecStart=-/sbin/agetty --autologin {OWNER} %I linux\n"
            ),
            "etc/profile.d/sway.sh": '[ "$(tty)" = /dev/tty1 ] && WLR_RENDERER=pixman exec sway\n',
            # Sway starts neither a locker nor a polkit agent by default.
            "etc/sway/config.d/session.conf": (
                "exec swayidle -w lock 'swaylock -f' before-sleep 'swaylock -f'\n"
                "exec GDK_BACKEND=x11 /usr/lib/policykit-1-gnome/polkit-gnome-authentication-agent-1\n"
            ),
        },
        ready_process="swayidle",
        relogin_command="systemctl restart getty@tty1",
        lock_command="swaylock",
    ),
    "xfce": Desktop(
        "xserver-xorg-core xserver-xorg-input-libinput x11-xserver-utils lightdm lightdm-gtk-greeter"
        " xfce4-session xfwm4 xfce4-settings light-locker xterm xfce4-notifyd policykit-1-gnome"
        " adwaita-icon-theme",
        {
            "etc/lightdm/lightdm.conf.d/owner.conf": (
                f"[Seat:*]\nautologin-user={OWNER}\ngreeter-hide-users=false\n"
            )
        },
        ready_process="light-locker",
        relogin_command="systemctl restart lightdm",
        lock_command="light-locker-command --lock",
        is_wayland=False,
    ),
    "gnome": Desktop(
        "gdm3 gnome-shell gnome-session gnome-keyring libpam-gnome-keyring gjs foot xwayland libgl1-mesa-dri",
        {
            "etc/gdm3/daemon.conf": f"[daemon]\nAutomaticLoginEnable=true\nAutomaticLogin={OWNER}\n",
            # Under emulation, GNOME Shell can exceed systemd's 90 s start timeout.
            "etc/systemd/user/org.gnome.Shell@wayland.service.d/slow.conf": (
                "[Service]\nTimeoutStartSec=600\n"
            ),
            # Automatic login supplies no password, so the keyring must have none.
            "etc/skel/.local/share/keyrings/default": "plain",
            "etc/skel/.local/share/keyrings/plain.keyring": (
                "[keyring]\ndisplay-name=plain\nlock-on-idle=false\nlock-after=false\n"
            ),
            "usr/share/glib-2.0/schemas/99_test.gschema.override": (
                "[org.gnome.desktop.session]\nidle-delay=0\n"
                "[org.gnome.desktop.interface]\nenable-animations=false\ncursor-blink=false\n"
            ),
        },
        ready_process="gsd-power",
        relogin_command="systemctl restart gdm",
        lock_command=f"{SCREENSAVER_CALL.format('gnome')}.Lock",
    ),
    "kde": Desktop(
        "sddm plasma-workspace plasma-workspace-wayland kwin-wayland polkit-kde-agent-1 kde-style-breeze"
        " foot xwayland libgl1-mesa-dri xserver-xorg-core qtwayland5 layer-shell-qt plasma-desktop",
        {
            "etc/sddm.conf.d/owner.conf": f"[Autologin]\nUser={OWNER}\nSession=plasmawayland\n",
            "etc/xdg/kscreenlockerrc": "[Daemon]\nAutolock=false\n",
            "etc/xdg/kwalletrc": "[Wallet]\nEnabled=false\n",
            "etc/xdg/ksplashrc": "[KSplash]\nEngine=none\n",
            "etc/xdg/kdeglobals": "[KDE]\nAnimationDurationFactor=0\n",
            "etc/environment": "QT_QUICK_BACKEND=software\nKWIN_COMPOSE=Q\n",
        },
        ready_process="plasmashell",
        relogin_command=(
            f"systemctl stop sddm; systemctl --user -M {OWNER}@ stop 'plasma-*' graphical-session.target;"
            " systemctl start sddm"
        ),
        lock_command=f"{SCREENSAVER_CALL.format('freedesktop')}.Lock",
        grace_lock_command=format_kde_locker_command(LockGrace=120, Timeout=1, Autolock="true"),
        grace_reset_command=format_kde_locker_command(LockGrace=5, Autolock="false"),
    ),
}
