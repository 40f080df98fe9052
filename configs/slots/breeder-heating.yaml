# yaml-language-server: $schema=../schemas/slot.json
# What this file leaves out comes from the standard profile. `interlock demo` writes the tables.
name: breeder-heating
description: Heating power that holds the plasma of a simulated tritium-breeding tokamak at its set point
task: regression
inputs:
  - {name: density, unit: 1e19/m3, range: [0, 20], regime: [4, 12]}
  - {name: current, unit: MA, range: [0, 15], regime: [6, 10]}
  - {name: last_power, unit: MW, range: [0, 40], regime: [0, 40]}
outputs:
  - {name: power, unit: MW, limits: [0, 40]}
data:
  train: ../data/breeder-train.csv
  validation: ../data/breeder-validation.csv
  holdout: ../data/breeder-holdout.csv
  group: shot
gates:
  accuracy: {max_rmse: {power: 0.6}}
  envelope: {rules: ["abs(power - last_power) <= 5"]}
shadow: {min_samples: 2000, min_duration: 2s}    # short, for the demo; the standard is 1h
promotion: operator
