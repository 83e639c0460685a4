"""One process of a JAX job, in which PyTorch cannot be imported. Usage: PORT RANK PROCESSES DEVICES FUNCTION FOLDER."""

import json
import os
import sys
from pathlib import Path


class NoTorch:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'")


sys.meta_path.insert(0, NoTorch())

import flax.linen as nn  # noqa: E402
import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402
from flax import nnx  # noqa: E402
from flax.training.train_state import TrainState  # noqa: E402
from jax.experimental import multihost_utils  # noqa: E402

from slurmrecover import Checkpointer, CheckpointError  # noqa: E402

MODEL, ADAM = nn.Dense(256, param_dtype=jnp.bfloat16), optax.adam(0.01, mu_dtype=jnp.float32)


def whole(tree):
    """All of its values, to compare bit for bit."""

    def of(leaf):
        leaf = jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        values = leaf if leaf.is_fully_addressable else multihost_utils.process_allgather(leaf, tiled=True)
        return np.asarray(values).tobytes().hex()

    return [of(leaf) for leaf in jax.tree.leaves(tree)]


def kinds(tree):
    return [[str(leaf.aval), repr(getattr(leaf.sharding, "spec", None))] for leaf in jax.tree.leaves(tree)]


def build(seed, shape, spec):
    """The step count is a plain number, and the optimizer's is on one device, until the first step."""
    mesh = jax.make_mesh(shape, ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    params = jax.tree.map(np.asarray, MODEL.init(jax.random.key(seed), jnp.zeros((1, 128)))["params"])
    shardings = {"kernel": jax.NamedSharding(mesh, spec), "bias": jax.NamedSharding(mesh, jax.P())}
    params = jax.device_put(params, shardings)
    return {
        "train": TrainState.create(apply_fn=MODEL.apply, params=params, tx=ADAM),
        "key": jax.random.key(seed, impl="rbg"),
    }


@jax.jit(donate_argnums=0)
def train_step(train, key):
    key, inner = jax.random.split(key)
    inputs = jax.random.normal(inner, (4, 128))
    loss, grads = jax.value_and_grad(lambda each: jnp.mean(MODEL.apply({"params": each}, inputs) ** 2))(train.params)
    return train.apply_gradients(grads=grads), key, loss


def train(folder, total, seed):
    state = build(seed, (2, 2), jax.P("model"))
    with Checkpointer(folder, state, snapshot_every=1) as ckpt:
        for _ in ckpt.steps(total):
            state["train"], state["key"], loss = train_step(state["train"], state["key"])
            ckpt.report_loss(loss)
    return state


def resumes(folder):
    calm, stopped = train(folder / "calm", 4, 0), train(folder / "hit", 2, 0)
    opened = set()
    sys.addaudithook(lambda event, arguments: opened.add(str(arguments[0])) if event == "open" else None)
    with Checkpointer(folder / "hit", restored := build(1, (2, 2), jax.P("model"))) as ckpt:
        ckpt.restore()
    shards = sorted({os.path.basename(path) for path in opened if path.endswith(".safetensors")})
    assert kinds(restored) == kinds(stopped)
    assert whole(train(folder / "hit", 4, 1)) == whole(calm) != whole(stopped)
    return {"values": whole(calm), "shards": shards, "kernel": whole(calm["train"].params["kernel"])[0]}


def on_another_mesh(folder):
    state = build(1, (1, jax.device_count()), spec := jax.P(None, "model"))
    wanted = jax.tree.map(lambda each: each.sharding, state["train"].params)
    abstract = jax.eval_shape(lambda: state)
    shapes = jax.tree.map(lambda a, b: a.update(sharding=b), abstract["train"].params, wanted)
    found = []
    for each in (state, abstract | {"train": abstract["train"].replace(params=shapes)}):
        with Checkpointer(folder / "calm", each) as ckpt:
            assert ckpt.restore() == 3 and each["train"].params["kernel"].sharding.spec == spec
        found.append(whole(each))
        assert np.isfinite(train_step(each["train"], each["key"])[2])
    return found


def with_nnx(folder):
    class Network(nnx.Module):
        def __init__(self, rngs):
            self.first, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.dropout, self.tied = nnx.Dropout(0.5, rngs=rngs), self.first

        def __call__(self, inputs):
            return self.tied(self.dropout(self.norm(self.first(inputs))))

    @nnx.jit
    def step(model, optim, rngs):
        inputs = jax.random.normal(rngs(), (8, 4))
        optim.update(model, nnx.grad(lambda each: jnp.mean(each(inputs) ** 2))(model))

    def run(name, total, seed, as_state=False):
        model, rngs = Network(nnx.Rngs(seed)), nnx.Rngs(seed + 7)
        optim = nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)
        state = {"model": nnx.state(model) if as_state else model, "optim": optim, "rngs": rngs}
        with Checkpointer(folder / name, state) as ckpt:
            for _ in ckpt.steps(total):
                step(model, optim, rngs)
        assert model.tied is model.first
        return whole(nnx.state((model, optim, rngs)))

    run("hit", 2, 0)
    run("split", 2, 0, as_state=True)
    return [run("calm", 4, 0), run("hit", 4, 1), run("split", 4, 1, as_state=True)]


def refusal(work):
    try:
        work()
    except CheckpointError as error:
        return str(error)
    return ""


def save(folder, state):
    with Checkpointer(folder, state) as ckpt:
        ckpt.save(0)


def restore(folder, state):
    with Checkpointer(folder, state) as ckpt:
        ckpt.restore()
    return state


def mistakes(folder):
    def donate():
        state = {"w": jnp.ones(4)}
        with Checkpointer(folder / "donated", state) as ckpt:
            for _ in ckpt.steps(1):
                jax.jit(lambda each: each + 1, donate_argnums=0)(state["w"])

    def diverge():
        state = {"params": {"w": jnp.zeros(1000, jnp.bfloat16)}}
        with Checkpointer(folder / "nan", state, snapshot_every=1) as ckpt:
            for step in ckpt.steps(4):
                state["params"] = {"w": (state["params"]["w"] + 1).at[0].set(jnp.nan if step >= 2 else 0)}

    def write_back(total, takes_restored=False):
        own = {"w": jnp.ones(4), "count": jnp.int32(0)}
        with Checkpointer(folder / "own", state := {"train": own}, snapshot_every=1) as ckpt:
            for _ in ckpt.steps(total):
                own = state["train"] = jax.tree.map(lambda each: each + 1, state["train"] if takes_restored else own)

    def never_write_back():
        with Checkpointer(folder / "stale", {"w": (w := jnp.ones(4))}, snapshot_every=1) as ckpt:
            for _ in ckpt.steps(2):
                w = w + 1

    write_back(3)
    with Checkpointer(folder / "constant", {"table": jnp.ones(7)}, snapshot_every=1) as ckpt:
        list(ckpt.steps(2))
    save(folder / "saved", {"train": TrainState.create(apply_fn=None, params={"w": jnp.ones(4)}, tx=ADAM)})
    wider = TrainState.create(apply_fn=None, params={"w": jnp.ones(5)}, tx=ADAM)
    found = {
        "donated": refusal(donate),
        "stale": refusal(never_write_back),
        "diverged": refusal(diverge),
        "own variable": [refusal(lambda: write_back(5)), refusal(lambda: write_back(5, takes_restored=True))],
        "shape": refusal(lambda: restore(folder / "saved", {"train": wider})),
        "unbuilt": refusal(lambda: restore(folder / "saved", {"train": None})),
        "abstract": refusal(lambda: save(folder / "abstract", {"w": jax.ShapeDtypeStruct((2,), jnp.float32)})),
    }
    first = {"w": jnp.zeros(1000, jnp.bfloat16)}
    last_good = restore(folder / "nan", {"params": first})["params"]["w"]
    return found | {"last good": float(last_good[1]), "first": float(first["w"][1])}


def fails_alone(folder):
    """Process 1 raises. Process 0 learns of that at its next snapshot, and raises too."""
    with Checkpointer(folder / "ckpt", state := {"w": jnp.ones(4)}, snapshot_every=1) as ckpt:
        for step in ckpt.steps(1000):
            state["w"] += 1 / (step < 2 or jax.process_index() == 0)


if __name__ == "__main__":
    port, rank, processes, devices = map(int, sys.argv[1:5])
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, processes, rank, coordinator_bind_address=address, shutdown_timeout_seconds=60
        )
    folder = Path(sys.argv[6])
    (folder / f"result-{rank}").write_text(json.dumps(globals()[sys.argv[5]](folder)))
