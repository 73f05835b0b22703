"""The head and its cross-entropy, over a vocabulary of 32,768."""

from benchmarks.harness import WIDTH, Workload, example, micro_batch, workload


def loss() -> Workload:
    batch = micro_batch()
    return workload(example("loss", batch, width=WIDTH, vocab_size=32768, cap=None), batch)


CASES = {"loss": loss}
