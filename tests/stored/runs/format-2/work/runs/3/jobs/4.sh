#!/bin/bash
#SBATCH --job-name=farm.follow-up.3-kwvex5.4
#SBATCH --comment=dag-submitter:label=farm:node=follow-up:run=3-kwvex5.4
#SBATCH --dependency=afternotok:2?afterany:3
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=500M
#SBATCH --time=15
#SBATCH --exclude=rs01
#SBATCH --partition=main
#SBATCH --open-mode=append

exec @PYTHON@ -I -c 'from submitter.cluster.follow_up import main; main()' @PROJECT@/.submit/runs/3 4
