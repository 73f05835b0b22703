"""A user's process, whose hub is the mock. The hub's address is read on import, hence a process."""

import json
import sys

from tests.data.mock_hub import _only_loopback


def main(name, work):
    sys.addaudithook(_only_loopback)
    import torch

    import hydralm
    from hydralm.cli import main as command

    tokens, results = torch.arange(8)[None], {}
    results["hydralm"] = hydralm.load(name, "cpu")[0](tokens).tolist()
    command(["export", name, f"{work}/again"])
    for other in ("someone/typo", "someone/llama"):
        try:
            hydralm.load(other)
        except hydralm.UserError as error:
            results[other] = str(error)
    results["imported"] = "hydralm.hf" in sys.modules

    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
    results["transformers"] = model(tokens).logits.tolist()
    results["end"] = AutoTokenizer.from_pretrained(name, trust_remote_code=True).eos_token_id
    model.save_pretrained(f"{work}/saved")
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
