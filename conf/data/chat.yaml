# Conversations: `messages`, ShareGPT or prompt/completion records. Only the assistant's tokens are scored.
kind: chat
path: null  # a file, a folder, a glob or a data set on the hub
