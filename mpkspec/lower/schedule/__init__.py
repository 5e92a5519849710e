"""From fused ops to tasks on SMs."""
