# @package _global_
# Conversations: `messages`, ShareGPT or prompt/completion records. Only the assistant's tokens are scored.
data:
  kind: chat
  path: null  # a file, a folder, a glob or a data set on the hub
eval: {sample: false}  # the closing sample has no question to answer
