"""Text to train on, and runs of it."""

import json
import random

from hydralm.config.overrides import load_config, typed_keys
from hydralm.training.launch import train

ANIMALS = ["cat", "dog", "heron", "naïve ox", "猫", "🦉"]
TOOLS = ["hammer", "lathe", "chisel", "drill"]
QUICK = ("compile=none", "train.seq_len=16", "train.batch_size=4", "data.validation_fraction=0.05")


def write_corpus(path, nouns, documents=120, most_sentences=40):
    pick = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(documents):
            count = pick.randint(1, most_sentences)
            text = " ".join(f"The {pick.choice(nouns)} sees a {pick.choice(nouns)}." for _ in range(count))
            print(json.dumps({"text": text}), file=file)
    return path


def data_overrides(corpus):
    return ["data=files", f"data.path={corpus}", f"data.cache_dir={corpus.parent / 'cache'}"]


def train_run(run_dir, corpus, *overrides):
    arguments = [f"run_dir={run_dir}", "logger=none", *data_overrides(corpus), *overrides]
    return train(load_config(arguments), typed_keys(arguments))
