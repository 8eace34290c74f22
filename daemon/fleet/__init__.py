"""Shows the state of many desktops, from the messages that they publish to a team's MQTT broker."""
