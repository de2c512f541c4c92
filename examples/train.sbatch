#!/bin/bash
# sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 examples/train.sbatch --config my_config.py
#SBATCH --job-name=meshfit
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGTERM two minutes before the time limit, so that there is time to save.
#SBATCH --signal=TERM@120

srun meshfit train "$@"
status=$?

# 75 means "saved, and not finished".
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
