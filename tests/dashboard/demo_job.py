"""A job for the screenshots. It prints what a training run would, and takes its number of steps as its argument."""

import math
import os
import random
import sys
import time
from pathlib import Path

steps, rank = int(sys.argv[1]), int(os.environ["SKY_NODE_RANK"])
rate, batch = float(os.environ.get("LR", "0.003")), int(os.environ.get("BATCH", "64"))
noise = random.Random(f"{rate} {batch} {rank}")
floor = 0.3 + 0.11 * (math.log10(rate) + 2.4) ** 2 + 1.6 / batch
print(f"\033[1mTraining with lr={rate} and batch={batch}\033[0m")
if rate >= 0.3:
    sys.exit("\033[31mRuntimeError: the loss is not finite\033[0m")
Path("checkpoints").mkdir(exist_ok=True)
for step in range(1, steps + 1):
    loss = floor + 2.2 * math.exp(-step / 9) + noise.gauss(0, 0.015)
    done = step % 20 or 20
    print(
        f"\repoch {(step - 1) // 20 + 1} {5 * done:3}%|{'█' * done:20}| {done}/20, loss={loss:.3f}", end="", flush=True
    )
    if rank == 0 and step % 4 == 0:
        print(f"\rSKY_METRIC step={step} val_loss={loss:.4f} accuracy={1 - loss / 3.1:.4f}")
    if done == 20:
        name = f"checkpoints/job-{os.environ['SKY_JOB_ID']}.pt"
        Path(name).write_bytes(bytes(1_400_000))
        print(f"\repoch {step // 20} 100%|{'█' * 20}| 20/20, loss={loss:.3f}\n\033[32mINFO\033[0m saved {name}")
    time.sleep(0.1 if steps <= 100 else 0.5)
