#!/usr/bin/env bash
# From the checkout, after scripts/build cuda:
#   sbatch configs/slurm.sbatch configs/qwen3-multinode.yaml data.train=/shared/tokens output=/shared/run
# Five minutes before the time limit the run saves and exits. The same command then resumes it.
#SBATCH --job-name=conclave
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300

exec scripts/launch "$@"
