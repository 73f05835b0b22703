"""A run's tokenizer as transformers' own."""

import tokenizers
from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from hydralm.common.errors import UserError
from hydralm.data import Tokenizer


def convert_tokenizer(tokenizer: Tokenizer, chat_template: str | None = None) -> PreTrainedTokenizerFast:
    """It puts the end token before each text, as training did, and pads with that token on the left."""
    assert tokenizer.spec is not None
    try:
        backend = tokenizers.Tokenizer.from_str(tokenizer.spec)
    except Exception as error:  # tokenizers 0.x raises plain Exceptions
        raise UserError(
            f"The tokenizers that transformers needs cannot read this tokenizer: {error}."
        ) from None
    end = tokenizer.eod_name
    backend.add_special_tokens([end])
    if backend.token_to_id(end) != tokenizer.eod:
        raise UserError(f"The end-of-document id {tokenizer.eod} cannot be given a token in tokenizer.json.")
    backend.no_padding()
    backend.no_truncation()
    backend.post_processor = processors.TemplateProcessing(
        single="end $A",
        pair="end $A $B",
        special_tokens=[{"id": "end", "ids": [tokenizer.eod], "tokens": [end]}],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=end,
        eos_token=end,
        pad_token=end,
        chat_template=chat_template,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
    )
