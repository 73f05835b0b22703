# Every key and its default is in hydralm/config/schema.py; the groups below override them.
defaults:
  - schema
  - model: hydra_small
  - kernels: auto
  - compile: auto
  - data: auto
  - optim: muon
  - logger: wandb
  - _self_
  - optional experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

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
    tally: {_target_: hydralm.experiments.sweep.Tally}
