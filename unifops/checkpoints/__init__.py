"""Model folders in safetensors format, read and converted without a framework."""
