"""Files, processes, devices and the terminal: what every command needs of the machine."""
