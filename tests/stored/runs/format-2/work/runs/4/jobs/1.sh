#!/bin/bash
#SBATCH --job-name=farm.guard.4-2tk4em.1
#SBATCH --comment=dag-submitter:label=farm:node=guard:run=4-2tk4em.1
#SBATCH --begin=now+15
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=500M
#SBATCH --time=15
#SBATCH --exclude=rs01
#SBATCH --partition=main
#SBATCH --open-mode=append

exec @PYTHON@ -I -c 'from submitter.cluster.follow_up import main; main()' @PROJECT@/.submit/runs/4 1
