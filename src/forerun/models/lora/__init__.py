"""LoRA adapters as peft saves them, merged into a checkpoint while it loads."""
