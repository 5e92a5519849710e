"""The terminal viewer. It only draws what trace/ computes."""
