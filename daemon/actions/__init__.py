"""Desktop actions: notifications, hooks, screen locks and password checks."""
