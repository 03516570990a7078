"""Stands for the training script of the manual's reader."""

import argparse
import json
import os
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--data", type=Path)
options = parser.parse_args()

if options.data:
    print(f"Reading {', '.join(sorted(os.listdir(options.data)))}")
print(f"Training with lr {options.lr}")
scale = 1 / options.lr
weight = 1.0 + options.seed
for _ in range(options.steps):
    weight -= weight / scale
    time.sleep(0.02)
Path("checkpoints").mkdir(exist_ok=True)
Path(f"checkpoints/lr{options.lr}-seed{options.seed}.json").write_text(json.dumps({"weight": weight}))
print(f"SKY_METRIC loss={weight**2:.4f}")
