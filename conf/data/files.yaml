# Text, source code, JSON, JSON Lines, CSV, TSV or Parquet, plain or compressed.
kind: files
path: null  # a file, a folder or a glob
column: text
