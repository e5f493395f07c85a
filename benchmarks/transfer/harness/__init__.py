"""Measures kvferry beside its peers and the limits of the machine. Start it with `../run`."""
