"""PEFT LoRA adapters, which are merged into a checkpoint's weights as those are read."""
