"""From a spec to verified programs: ops, fused ops, tasks on SMs, and events."""
