#!/bin/bash
#SBATCH --job-name=farm.b.4-2tk4em.3
#SBATCH --comment=dag-submitter:label=farm:node=b:run=4-2tk4em.3
#SBATCH --array=0-0
#SBATCH --dependency=afterok:7
#SBATCH --kill-on-invalid-dep=yes
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=200M
#SBATCH --time=30
#SBATCH --exclude=rs01
#SBATCH --partition=main
#SBATCH --open-mode=append
#SBATCH --hold

# The first keeps the old count after a resize, which is fatal to srun in some versions. The second is a credential.
unset SLURM_TRES_PER_TASK SLURM_JWT
dag_cpus=$((${SLURM_NTASKS:-1} > 1 ? ${SLURM_CPUS_PER_TASK:-1} : ${SLURM_CPUS_ON_NODE:-1}))
exec @PYTHON@ -I -S -c 'import sys; sys.path.append(sys.argv.pop(1)); from submitter.runner.job import main; main()' @LIBRARY@ @PROJECT@/.submit/runs/4 3 \
  id="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}" \
  element="${SLURM_ARRAY_TASK_ID:-0}" \
  name="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}" \
  restart="${SLURM_RESTART_COUNT:-0}" \
  host="$SLURMD_NODENAME" \
  slots="$dag_cpus" \
  memory_mb="${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * ${SLURM_CPUS_ON_NODE:-1}))}" \
  output=@PROJECT@/.submit/runs/4/jobs/3."${SLURM_ARRAY_TASK_ID:-0}".out
