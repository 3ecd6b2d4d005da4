#!/usr/bin/env bash
# Submit this with the arguments of `conclave launch`, from a shell that has conclave on its PATH or
# from a built checkout:
#   sbatch slurm.sbatch --requeue qwen3-multinode data.train=/shared/tokens output=/shared/run
# Five minutes before the time limit the run saves and exits. With --requeue the job then waits in
# the queue to go on; without it, the same command resumes the run.
#SBATCH --job-name=conclave
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# With exec, Slurm's signal reaches the launcher and not this shell.
if [[ -x scripts/launch && -f configs/slurm.sbatch ]]; then exec scripts/launch "$@"; fi
exec conclave launch "$@"
