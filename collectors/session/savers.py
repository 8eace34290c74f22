"""Monitors the screen savers that report their state on the session bus, such as XFCE's and MATE's."""

from contextlib import suppress

from jeepney import DBusAddress, DBusErrorResponse, MatchRule, message_bus, new_method_call

from ...models.core.errors import StillmeError
from ..dbus import Bus, connect_bus
from .state import StateCallback

_BUS_NAMES = tuple(
    f"org.{vendor}.ScreenSaver" for vendor in ("freedesktop", "gnome", "xfce", "mate", "cinnamon")
)


async def monitor_screen_savers(on_state: StateCallback) -> None:
    """Reports to `on_state` whether any screen saver is active, until the session bus is lost."""
    with suppress(StillmeError):
        async with connect_bus("SESSION", "monitor the screen saver") as bus:
            for name in _BUS_NAMES:
                await bus.subscribe(MatchRule(type="signal", interface=name, member="ActiveChanged"))
                exit_rule = MatchRule(type="signal", sender="org.freedesktop.DBus", member="NameOwnerChanged")
                exit_rule.add_arg_condition(0, name)
                await bus.subscribe(exit_rule)
            (registered_names,) = await bus.call(message_bus.ListNames())
            is_active_by_name = {
                name: await _is_saver_active(bus, name) for name in _BUS_NAMES if name in registered_names
            }
            while True:
                on_state(is_saver_active=any(is_active_by_name.values()))
                signal = await bus.receive_signal()
                if signal.name == "ActiveChanged":
                    # A saver can own two bus names, and signal a change under only one of them.
                    is_active_by_name = {signal.interface: bool(signal.body[0])}
                elif signal.name == "NameOwnerChanged":
                    is_active_by_name.pop(signal.body[0], None)
    on_state(is_saver_active=False)


async def _is_saver_active(bus: Bus, bus_name: str) -> bool:
    with suppress(DBusErrorResponse, TimeoutError):
        address = DBusAddress("/" + bus_name.replace(".", "/"), bus_name, bus_name)
        return bool((await bus.call(new_method_call(address, "GetActive")))[0])
    return False
