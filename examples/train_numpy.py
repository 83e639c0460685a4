"""Teaches a small network to tell two spirals apart, with NumPy alone."""

import argparse
import socket
import time

import numpy as np

from slurmrecover import Checkpointer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--pause", type=float, default=0.05, help="seconds a step waits, as if for a GPU")
args = parser.parse_args()

rng = np.random.default_rng(0)
weights = {
    "hidden": rng.normal(0, 2, (2, 64)),
    "bias": rng.normal(0, 1, 64),
    "output": rng.normal(0, 0.1, 64),
}
momentum = {name: np.zeros_like(value) for name, value in weights.items()}


def train_one_batch():
    labels, radius = rng.integers(0, 2, 256), rng.uniform(0.2, 1, 256)
    angle = 4 * radius + np.pi * labels
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)

    hidden = np.tanh(points @ weights["hidden"] + weights["bias"])
    chance = 1 / (1 + np.exp(-hidden @ weights["output"]))
    error = (chance - labels) / len(labels)
    hidden_error = np.outer(error, weights["output"]) * (1 - hidden**2)
    gradients = {"hidden": points.T @ hidden_error, "bias": hidden_error.sum(0), "output": hidden.T @ error}
    for name, gradient in gradients.items():
        momentum[name] = 0.9 * momentum[name] + gradient
        weights[name] -= 0.3 * momentum[name]
    return -np.log(np.where(labels, chance, 1 - chance)).mean()


print(f"training on {socket.gethostname()}")
with Checkpointer("ckpt", {"weights": weights, "momentum": momentum, "rng": rng}) as ckpt:
    for step in ckpt.steps(args.steps):
        loss = train_one_batch()
        time.sleep(args.pause)
        if step % 20 == 0:
            print(f"step {step} loss {loss:.4f}")

np.savez("weights.npz", **weights)
print("wrote weights.npz")
