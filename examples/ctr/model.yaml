# submit train --model model.yaml --engine LocalCluster --set data=clicks.csv --set worker_num=2
model: ctr
params:
  data: ""  # a CSV file, or a folder that holds one; empty generates data
  seed: 0
  server_num: 1
  worker_num: 1
sampler:
  data: "{{ params.data }}"
  # dense: [price]  # columns of numbers, and
  # lists: [tags]   # of several values, if they are not found
  epochs: 2
  passes_per_epoch: 3
  batch_size: 512
  seed: "{{ params.seed }}"
train:
  factors: 8
  learning_rate: 0.1
  seed: "{{ params.seed }}"
  server_num: "{{ params.server_num }}"
  worker_num: "{{ params.worker_num }}"
