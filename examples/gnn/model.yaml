# submit train --model model.yaml --engine LocalCluster --set data=/data/cora --set worker_num=2
model: gcn
params:
  data: ""  # a graph folder; empty generates a graph
  seed: 0
  server_num: 1
  worker_num: 1
  sender_num: 1
sampler:
  data: "{{ params.data }}"
  epochs: 200
  batch_size: 70
  neighbours: 10
  layers: 1
  self_loops: true
  sender_num: "{{ params.sender_num }}"
  seed: "{{ params.seed }}"
train:
  hidden: 64
  learning_rate: 0.01
  weight_decay: 0.0005
  dropout: 0.8
  seed: "{{ params.seed }}"
  server_num: "{{ params.server_num }}"
  worker_num: "{{ params.worker_num }}"
