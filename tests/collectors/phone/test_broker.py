from stillme.collectors.phone.broker import build_access_control_options


def test_access_control_uses_the_mosquitto_plugins_if_they_are_installed(tmp_path):
    executable, plugin_directory = tmp_path / "sbin/mosquitto", tmp_path / "lib/x86_64-linux-gnu"
    for directory in (executable.parent, plugin_directory):
        directory.mkdir(parents=True)
    assert build_access_control_options(executable) == ["password_file passwords", "acl_file access"]
    for name in ("password_file", "acl_file"):
        (plugin_directory / f"mosquitto_{name}.so").touch()
    assert build_access_control_options(executable) == [
        f"global_plugin {plugin_directory}/mosquitto_password_file.so",
        "plugin_opt_password_file passwords",
        f"global_plugin {plugin_directory}/mosquitto_acl_file.so",
        "plugin_opt_acl_file access",
    ]
