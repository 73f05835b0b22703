# A data set on the Hugging Face hub, or a local folder in its layout. It is streamed.
kind: hf
path: null  # such as Salesforce/wikitext
config: null
split: train
column: text
max_tokens: null  # take only the first so many
