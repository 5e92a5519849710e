"""The parts of the simulator: what tasks cost, and the events that play them out."""
