"""Stream text from a run or an export. Only the text goes to standard output."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence

from hydralm.common.console import console
from hydralm.inference.arguments import MODEL_KEYS, explaining_out_of_memory, new_parser, parse
from hydralm.inference.sampling import MAX_TOKENS, MAX_TOKENS_LIMIT, Sampling, check_max_tokens


def main(arguments: Sequence[str]) -> None:
    parser = new_parser("generate", __doc__)
    add = parser.add_argument
    add("--prompt", action="append", metavar="TEXT", help="how the document starts; repeat it for a batch")
    limits = f"at most {MAX_TOKENS_LIMIT:,}; default: %(default)s"
    add("--max-tokens", type=int, default=MAX_TOKENS, metavar="N", help=limits)
    add("--temperature", type=float, default=1.0, metavar="T", help="0 takes the likeliest token; default: 1")
    add("--top-k", type=int, metavar="K", help="choose among the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="choose among the fewest that add up to P")
    add("--seed", type=int, help="the same seed gives the same text")
    add("--compile", action="store_true", help="compile the step first, for faster tokens")
    options, config = parse(parser, arguments, MODEL_KEYS)
    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    check_max_tokens(options.max_tokens)
    prompts = options.prompt or [""]

    # Megatron takes seconds to import: mistakes come first.
    from hydralm.inference.loading import load
    from hydralm.inference.text import stream

    with explaining_out_of_memory("Ask for fewer tokens or prompts. "):
        model, tokenizer = load(options.run, config.device, kernels=config.kernels)
        steps = stream(
            model,
            tokenizer,
            prompts,
            max_tokens=options.max_tokens,
            sampling=sampling,
            compile=options.compile,
        )
        if options.compile:
            console.print("The second token compiles the step.")
        try:
            _show(prompts, steps)
        except BrokenPipeError:
            # The reader has had enough, as `head` does. Python would fail again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(128 + signal.SIGPIPE)


def _show(prompts: list[str], steps: Iterator[list[str]]) -> None:
    """The first prompt's text appears as it is made. The others follow, each after an empty line."""
    first, *others = prompts
    print(first, end="", flush=True)
    for now, *later in steps:
        print(now, end="", flush=True)
        others = [text + gained for text, gained in zip(others, later, strict=True)]
    print("", *others, sep="\n\n", flush=True)
