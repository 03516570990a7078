name: train
workdir: .
resources:
  accelerators: 1
run: python train.py
