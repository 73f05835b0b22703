# @package task
# Multi-query associative recall: give the value that came with each key.
name: recall
pairs: 8
symbols: 32
