"""Stands for the evaluation script of the manual's reader."""

from pathlib import Path

print(f"Evaluated {len(list(Path('checkpoints').glob('*.json')))} checkpoints")
