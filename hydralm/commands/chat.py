"""Talk to a model that was fine-tuned with data=chat. Each line of standard input is one turn."""

import sys
from collections.abc import Iterator, Sequence

from hydralm.commands.arguments import MODEL_KEYS, config_of, new_parser, parse
from hydralm.commands.generate import add_sampling_options, sampling_of, writing_to_a_pipe
from hydralm.common.console import console

CLEAR = "/clear"


def main(arguments: Sequence[str]) -> None:
    parser = new_parser("chat", __doc__, takes_run=True)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    add_sampling_options(parser)
    options = parse(parser, arguments, MODEL_KEYS)
    sampling, config = sampling_of(options), config_of(options)

    from hydralm.config.defaults import pick_device
    from hydralm.data.chat_format import ChatFormat
    from hydralm.inference.arguments import explaining_out_of_memory
    from hydralm.runs.source import open_source

    device, source = pick_device(config.device), open_source(options.run)
    ChatFormat(source.tokenizer)

    # Megatron takes seconds to import: mistakes come first.
    from hydralm.inference.chat import Chat
    from hydralm.inference.loading import build_model

    with explaining_out_of_memory("Ask for fewer tokens. "), writing_to_a_pipe():
        model = build_model(source.config, source.read_weights(), device, config.kernels)
        console.print(f"Talking to {source.name}. {CLEAR} starts again, and Ctrl-D ends.")
        chat = Chat(model, source.tokenizer, options.system)
        for line in _lines():
            if line == CLEAR:
                chat = Chat(model, source.tokenizer, options.system)
                continue
            before = len(chat.tokens)
            for text in chat.stream(line, max_tokens=options.max_tokens, sampling=sampling):
                print(text, end="", flush=True)
            print(flush=True)
            if before <= source.seq_len < len(chat.tokens):
                console.print(f"note: this is now longer than the {source.seq_len:,} tokens of training.")


def _lines() -> Iterator[str]:
    try:
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
    except EOFError:
        return
