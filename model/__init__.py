"""The network: config, stack, streams, mixers, Megatron specs and regions."""
