# Every key and its default is in hydralm/config/schema.py; the groups below override them.
defaults:
  - schema
  - _self_
  - model: hydra_small
  - kernels: auto
  - compile: auto
  - data: auto
  - optim: muon
  - logger: wandb
  - optional experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

data: {validation_documents: 32}
eval: {sampling: spread}
parallel: {shard: auto}

# The trainer makes its own run folder, so Hydra writes nothing for a single run.
hydra:
  output_subdir: null
  job:
    chdir: false
  run:
    dir: .
  sweep:
    dir: ${sweep_dir:${run_dir},${hydra.runtime.choices.experiment},${hydra.overrides.task}}
    subdir: .  # a job's folder is named after its settings, by hydralm.experiments
  callbacks:
    tally: {_target_: hydralm.experiments.tally.Tally}
