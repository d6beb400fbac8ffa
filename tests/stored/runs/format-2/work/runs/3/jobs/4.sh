#!/bin/bash
#SBATCH --job-name=farm.follow-up.3-zc3gt5.4
#SBATCH --comment=dag-submitter:label=farm:node=follow-up:run=3-zc3gt5.4
#SBATCH --dependency=afternotok:2?afterany:3
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=500M
#SBATCH --exclude=rs01
#SBATCH --open-mode=append

exec @PYTHON@ -c 'import sys; sys.path[:] = filter(None, sys.path); from submitter.cluster.follow_up import main; main()' @PROJECT@/.submit/runs/3 4
