"""DeepFM on simulated click logs in Parquet files, with early stopping by AUC.

    python examples/deepfm.py
    splitstep run --trainers 2 --servers 2 examples/deepfm.py --best runs/deepfm

Ids are raw: strings, 64-bit numbers, and a bag of tags. Each trainer reads its own files, which differ in
length. The tables follow Adagrad, and the other layers Adam.
"""

import argparse
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

import splitstep as ss

WIDTH, BATCH, EPOCHS = 8, 512, 20
EVERY, PATIENCE = 20, 40  # steps
TRAIN_FILES, VALID_FILES = [14_336, 4_096, 9_300], [5_003, 3_072]  # The count of examples in each.

parser = argparse.ArgumentParser(description="Train DeepFM on Parquet files.")
parser.add_argument("--features", type=int, default=26, help="how many columns hold one id each; at least 3")
parser.add_argument("--best", metavar="FOLDER", help="keep the model with the best AUC here")
options = parser.parse_args()
COLUMNS = [f"c{number}" for number in range(options.features)]


def simulate(count, seed):
    """A log in which a few ids are common and most are rare. Clicks follow three columns and the tags."""
    rng = np.random.default_rng(seed)
    ids = rng.zipf(1.4, (len(COLUMNS), count))
    tags = [rng.zipf(1.4, length) for length in rng.integers(7, size=count)]
    logits = (
        np.sin(ids[0]) + np.cos(ids[1]) * np.sin(3 * ids[2]) + [np.cos(2 * bag).sum() / 2 for bag in tags]
    )
    columns = [row.astype(str) if n % 2 else row * 0x1E3779B97F4A7C15 for n, row in enumerate(ids)]
    clicks = 2 * logits + rng.logistic(size=count) > 1
    return pa.table(dict(zip(COLUMNS, columns, strict=True)) | {"tags": tags, "click": clicks})


def own_files(folder, counts):
    """This trainer's share of the files. With real logs, that is `paths[job.index :: job.trainers]`."""
    files = {count: Path(folder, f"{count}.parquet") for count in counts[job.index :: job.trainers]}
    for count, file in files.items():
        pq.write_table(simulate(count, seed=count), file)
    return list(files.values())


def batches(files):
    for file in files:
        for rows in pq.ParquetFile(file).iter_batches(BATCH):
            ids = {name: np.asarray(rows[name]) for name in COLUMNS}
            yield {
                "ids": {name: ss.hash_keys(raw) if raw.dtype == object else raw for name, raw in ids.items()},
                "tags": ss.Ragged.from_arrow(rows["tags"]),
                "click": np.asarray(rows["click"]),
            }


class DeepFM(nn.Module):
    @nn.compact
    def __call__(self, batch):
        def table(name):  # Column 0 is the id's own weight. The count of rows is no limit.
            return nn.Embed(
                1000, 1 + WIDTH, embedding_init=nn.initializers.normal(0.01), name=f"table_{name}"
            )

        tags = batch["tags"]
        rows = [table(name)(ids) for name, ids in batch["ids"].items()]
        rows = jnp.stack([*rows, tags.pool(table("tags")(tags.values), "sum")], axis=1)
        weights, vectors = rows[..., 0], rows[..., 1:]
        pairs = (vectors.sum(axis=1) ** 2 - (vectors**2).sum(axis=1)) / 2
        hidden = nn.relu(nn.Dense(64)(vectors.reshape(len(rows), -1)))
        return weights.sum(axis=1) + pairs.sum(axis=1) + nn.Dense(1)(hidden)[:, 0]


def init(key):
    return DeepFM().init(key, {"ids": dict.fromkeys(COLUMNS, np.zeros(1, int)), "tags": ss.Ragged([0], [1])})


def predict(params, batch):
    return DeepFM().apply(params, batch), batch["click"]


def loss_fn(params, batch):
    return optax.sigmoid_binary_cross_entropy(*predict(params, batch)).mean()


def labels(params):
    return jax.tree.map_with_path(lambda path, _: "table" if path[-1].key == "embedding" else "dense", params)


def validate(trainer):
    scores, clicks = trainer.evaluate(predict, batches(valid))
    auc, step = roc_auc_score(clicks, scores), trainer.step_count
    if job.index == 0:
        print(f"step {step}: AUC {auc:.4f} on {len(clicks):,} examples")
    if auc > trainer.extra.get("auc", 0):
        trainer.extra.update(auc=auc, step=step)
        if options.best:
            trainer.save(options.best)
    return step - trainer.extra["step"] >= PATIENCE


job = ss.job()
optimizer = optax.partition({"table": optax.adagrad(0.1, 1e-4), "dense": optax.adam(3e-3)}, labels)
with (
    tempfile.TemporaryDirectory() as folder,
    ss.Trainer(loss_fn, optimizer, init, keyed=["*/embedding"]) as trainer,
):
    train, valid = (own_files(folder, counts) for counts in (TRAIN_FILES, VALID_FILES))
    trainer.fit(batches(train * EPOCHS), every=EVERY, callback=validate)
    if job.index == 0:
        print("best: step {step}, AUC {auc:.4f}".format(**trainer.extra))
