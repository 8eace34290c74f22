"""The one way to change anything: typed commands, the policy that admits them, and their socket."""
