data:
  holdout: ../holdout.csv
  train: ../train.csv
gates:
  accuracy:
    max_rmse: 0.4
  reproducibility:
    waive: Written by hand, so no recipe
inputs:
- name: density
  range:
  - 0
  - 20
  regime:
  - 2
  - 8
- name: flow
  range:
  - 0
  - 20
  regime:
  - 2
  - 8
name: heater
outputs:
- limits:
  - 0
  - 40
  name: power
  unit: MW
shadow:
  min_duration: 0
  min_samples: 500
task: regression
