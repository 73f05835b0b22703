"""scripts/train.slurm, with stand-ins for Slurm's commands, torchrun and a rank."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "train.slurm"
STAND_INS = {
    "scontrol": 'echo "scontrol $*" >> calls; printf "first\\nsecond\\n"',
    "scancel": 'echo "scancel $*" >> calls; kill -TERM "$(cat srun.pid)"',
    "srun": 'echo $$ > srun.pid; exec "$@"',
    "torchrun": """echo "torchrun $*" >> calls; trap 'echo "30 s are left" >> calls' TERM
        rank; exit $?""",
    "rank": """trap 'sleep 0.2; echo saved >> calls; exit 143' TERM
        echo started; for _ in $(seq "$TICKS"); do sleep 0.05; done""",
}


@pytest.mark.parametrize("out_of_time", [False, True])
def test_it_requeues_only_after_a_warning_and_once_the_ranks_have_saved(tmp_path, out_of_time):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "2", "SLURM_JOB_NODELIST": "nodes"}
    environment = {
        **slurm,
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "TICKS": "600" if out_of_time else "1",
    }
    with subprocess.Popen(
        [SCRIPT, "model=hydra_large"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        if out_of_time:
            job.send_signal(signal.SIGUSR1)
        assert job.wait(60) == (143 if out_of_time else 0)
    _, launch, *later = (tmp_path / "calls").read_text().splitlines()
    assert "first:29500" in launch and launch.endswith("train run_dir=runs/slurm-7 model=hydra_large")
    assert later == (["scancel --signal=TERM 7", "saved", "scontrol requeue 7"] if out_of_time else [])
