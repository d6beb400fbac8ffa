#!/bin/bash
#SBATCH --job-name=farm.guard.3-zc3gt5.1
#SBATCH --comment=dag-submitter:label=farm:node=guard:run=3-zc3gt5.1
#SBATCH --begin=now+15
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=500M
#SBATCH --exclude=rs01
#SBATCH --open-mode=append

exec @PYTHON@ -c 'import sys; sys.path[:] = filter(None, sys.path); from submitter.cluster.follow_up import main; main()' @PROJECT@/.submit/runs/3 1
