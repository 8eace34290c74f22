"""Accesses the system keyring in a child process; its libraries would permanently add 5 MB to the daemon.

The arguments are `get`, `create` or `delete`, and an entry name. It prints the key if there is one, or an
error with exit status 1. `create` stores the key from standard input, unless the entry already exists.
"""

import sys

import keyring
from keyring.errors import NoKeyringError

_SERVICE_NAME = "stillme"


def main(action: str, entry_name: str) -> int:
    try:
        key = keyring.get_password(_SERVICE_NAME, entry_name)
        if key is None and action == "create":
            keyring.set_password(_SERVICE_NAME, entry_name, sys.stdin.read())
            key = keyring.get_password(_SERVICE_NAME, entry_name)
        if key is not None and action == "delete":
            keyring.delete_password(_SERVICE_NAME, entry_name)
    except NoKeyringError:
        return 0
    except Exception as error:  # noqa: BLE001 - each backend has its own exception types
        print(error)
        return 1
    print(key or "")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
