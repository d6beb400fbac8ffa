# A render farm: rs* hosts are kept for other work, and rr* hosts take only the lightest tasks.
engine: slurm
levels:
  all: {slots: 1, exclude_hosts: ["rs*"], min_host_memory: 25G}
  cpu:
    normal: {slots: [1, 2], exclude_hosts: ["rr*"]}
    intensive: {slots: [2, 4], exclude_hosts: ["rr*"]}
  ram:
    normal: {slots: [1, 2], exclude_hosts: ["rr*"]}
    intensive: {slots: [2, 4], exclude_hosts: ["rr*"]}
  gpu:
    normal: {gpus: 1, features: [cuda8G]}
    intensive: {gpus: 1, features: [cuda16G]}
