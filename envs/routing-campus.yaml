# Routing on a network from a file.
algorithm: gcrl-mha
env: routing
env_config:
  graph_file: envs/campus.csv
  num_packets: 30
