version: 1
engine: slurm
levels:
  all: {slots: 1, exclude_hosts: ["rs*"]}
  ram:
    normal: {memory: 200M}
  gpu:
    normal: {gpus: 1, features: [cuda16G]}
ceiling: {memory: 1G, time: 1h}
options: {grace_s: 1, poll_s: 0.5}
