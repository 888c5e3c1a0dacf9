"""Checkpoints that are published already quantized, in safetensors."""
