"""Text that the shared runs have not seen."""

import json
import random

TOOLS = ["hammer", "lathe", "chisel", "drill"]
ON_ANY_DEVICE = ("device=auto", "compile=none")


def write_new_text(path, documents, most_sentences):
    pick = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(documents):
            count = pick.randint(1, most_sentences)
            text = " ".join(f"The {pick.choice(TOOLS)} hits a {pick.choice(TOOLS)}." for _ in range(count))
            print(json.dumps({"text": text}), file=file)
    return path


def data_overrides(corpus):
    return ["data=files", f"data.path={corpus}", f"data.cache_dir={corpus.parent / 'cache'}"]
