"""The frozen types that the compiler works on, the ops, and the layouts shared with the device."""
