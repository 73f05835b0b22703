"""`eval.tasks`: tasks of lm-evaluation-harness, scored while a model trains."""

from pathlib import Path

from hydralm.common.settings import require
from hydralm.config.schema import RunConfig
from hydralm.data import Tokenizer
from hydralm.evaluation.adapter import HarnessLM
from hydralm.evaluation.harness import Tasks, scores_of
from hydralm.model.stack import HydraLM


class TrainingBenchmarks:
    """The tasks and their data are loaded once, before the run starts."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        settings = config.eval
        require(
            tokenizer.has_text, "eval.tasks", settings.tasks, "needs text, and this run has only token ids"
        )
        folder = Path(settings.include_path).expanduser() if settings.include_path else None
        self._tasks = Tasks(settings.tasks, folder, "eval.include_path")
        self._tokenizer, self._num_fewshot = tokenizer, settings.num_fewshot
        self._max_length = settings.max_length or config.get("train.seq_len")

    def __call__(self, model: HydraLM, limit: int | None) -> dict[str, float]:
        lm = HarnessLM(model, self._tokenizer, self._max_length, "eval.max_length")
        record = self._tasks.run(lm, limit, self._num_fewshot, standard_errors=False)
        return {f"{score['task']}/{score['metric']}": score["value"] for score in scores_of(record)}
