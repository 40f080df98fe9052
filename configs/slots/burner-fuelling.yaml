# yaml-language-server: $schema=../schemas/slot.json
# What this file leaves out comes from the standard profile. `interlock demo` writes the tables.
name: burner-fuelling
description: Fuelling rate of a simulated deuterium and helium-3 mirror machine, and the availability that follows
task: regression
inputs:
  - {name: plug_field, unit: T, range: [0, 40], regime: [20, 28]}
  - {name: helium_share, range: [0, 1], regime: [0.2, 0.5]}
  - {name: beam_power, unit: MW, range: [0, 200], regime: [60, 140]}
outputs:
  - {name: fuel_rate, unit: mg/s, limits: [0, 30]}
  - {name: availability, limits: [0, 1]}       # the constraint of the same name holds it closer
data:
  train: ../data/burner-train.csv
  validation: ../data/burner-validation.csv
  holdout: ../data/burner-holdout.csv
  group: shot
gates:
  accuracy: {max_rmse: {fuel_rate: 0.25, availability: 0.004}}
  claims:
    constraints:
      - name: plug_stress
        range: [3, 3.9]
        unit: times the allowable
        statement: At the design bore, stress in the plug is 3 to 3.9 times the allowable.
      - name: extrapolation
        range: [166, 830]
        unit: times
        statement: The operating regime lies 166 to 830 times beyond any device built, so no data validates it.
      - name: helium3_demand
        range: [400, 400]
        unit: times the domestic supply
        statement: One commercial unit needs about 400 times the domestic supply of helium-3.
      - name: availability
        range: [0.86, 0.995]
        statement: Availability is 0.86 to 0.995, against the 0.99982 that hyperscale customers need.
shadow: {min_samples: 2000, min_duration: 2s}    # short, for the demo; the standard is 1h
promotion: operator
