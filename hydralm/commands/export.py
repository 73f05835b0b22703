"""Write a run's weights as safetensors, with its config and tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hydralm.commands.arguments import CORPUS_KEYS, MODEL_KEYS, config_of, new_parser, parse
from hydralm.common.console import output
from hydralm.common.errors import UserError
from hydralm.common.extras import require_extra
from hydralm.kernels.choices import MXFP4_BLOCK

if TYPE_CHECKING:
    from hydralm.model.config import ModelConfig
    from hydralm.runs.source import Source


def main(arguments: Sequence[str]) -> None:
    parser = new_parser("export", __doc__, takes_run=True)
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument(
        "--format",
        choices=("hydralm", "hf"),
        default="hydralm",
        help="hf is a folder that transformers loads",
    )
    parser.add_argument(
        "--quantise",
        "--quantize",
        action="store_true",
        help="store bf16 experts as MXFP4, and report the change in loss on the text that eval would score",
    )
    options = parse(parser, arguments, (*CORPUS_KEYS, *MODEL_KEYS))
    if not options.quantise and (
        unused := [o for o in options.overrides if not o.startswith(("device=", "plugins="))]
    ):
        raise UserError(f"{unused[0]} has no effect without --quantise.")
    config = config_of(options)

    from hydralm.config.defaults import pick_device
    from hydralm.inference.arguments import explaining_out_of_memory, held_out_text
    from hydralm.runs.export import WEIGHTS_FILE, require_vacant, write_export
    from hydralm.runs.source import open_source

    out = Path(options.out).expanduser()
    require_vacant(out)
    if options.format == "hf":
        require_extra("transformers", "hf", "--format hf")
    device, source = pick_device(config.device), open_source(options.run)
    stored = _quantised(source) if options.quantise else source.config

    # Megatron takes seconds to import: mistakes come first.
    from hydralm.inference.loading import build_model, with_packed_experts
    from hydralm.inference.scoring import score

    with explaining_out_of_memory():
        weights = source.read_weights()
        if options.quantise:
            samples = held_out_text(source, config, options.overrides).held_out
            before, after = (
                score(build_model(model, weights, device, config.kernels), samples)
                for model in (source.config, stored)
            )
            output.print(
                f"MXFP4 experts change the loss on {before.tokens:,} tokens from {before.loss:.4f} "
                f"to {after.loss:.4f} ({after.loss - before.loss:+.4f} nats)."
            )
        weights = with_packed_experts(weights, stored, device)
    if options.format == "hf":
        from hydralm.hf.export import write_pretrained

        write_pretrained(out, source, stored, weights)
    else:
        write_export(out, stored, source.tokenizer, source.seq_len, weights, source.step)
    megabytes = (out / WEIGHTS_FILE).stat().st_size / 1e6
    output.print(f"Exported {source.name} to {out}: {megabytes:,.1f} MB of weights.")


def _quantised(source: "Source") -> "ModelConfig":
    config, experts = source.config, source.config.expert_settings()
    unfit = [key for key, each in experts.items() if config.width % MXFP4_BLOCK or each.width % MXFP4_BLOCK]
    if all(each.weights != "bf16" for each in experts.values()):
        reason = "its experts are MXFP4 already" if experts else "it has no experts"
    elif unfit:
        reason = f"MXFP4 needs model.width and {unfit[0]}.width in multiples of {MXFP4_BLOCK}"
    else:
        return config.with_experts(lambda _: {"weights": "mxfp4"})
    raise UserError(f"Cannot quantise {source.path}: {reason}. Leave --quantise out.")
