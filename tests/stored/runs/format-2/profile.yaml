version: 1
engine: slurm
levels:
  all: {slots: 1, exclude_hosts: ["rs*"]}
  ram:
    normal: {memory: 200M}
  gpu:
    normal: {gpus: 1, features: [cuda16G]}
ceiling: {memory: 1G, time: 1h}
queues:
  main: {time: 2h, gpus: 2}
qos_limits:
  debug: {time: 5m, slots: 2}
default_time: 30m
options: {grace_s: 1, poll_s: 0.5, follow_up: {time: 15m}}
