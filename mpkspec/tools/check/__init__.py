"""`mpkspec check`: what the compiler made of a spec."""
