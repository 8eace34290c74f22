"""Runs the command as `python -m stillme.daemon`."""

import sys

from .cli import main

sys.exit(main())
