name: arm-reach
description: A simulated six-joint arm reaches to within 0.18 m of a target in 512 steps.
inputs:
  - {name: angle, count: 6, unit: rad, range: [-4, 4]}
  - {name: sine, count: 6, range: [-1, 1]}
  - {name: cosine, count: 6, range: [-1, 1]}
  - {name: speed, count: 6, unit: rad/s, range: [-10, 10]}
  - {name: last_command, count: 6, unit: rad/s, range: [-1, 1]}
  - {name: tip, count: 3, unit: m, range: [-2, 2]}
  - {name: target, count: 3, unit: m, range: [-2, 2]}
  - {name: offset, count: 3, unit: m, range: [-4, 4]}
  - {name: distance, unit: m, range: [0, 4]}
  - {name: clock, range: [0, 1]}
outputs:
  - {name: command, count: 6, unit: rad/s, limits: [-1, 1]}
looks: {budget: 1}
gates:
  accuracy: {waive: "A policy with no labelled holdout; the rollout gate stands in"}
  calibration: {waive: "The policy states no uncertainty"}
  abstention: {waive: "The simulated task has no inputs outside its regime"}
  reproducibility: {waive: "The demo trains the policies itself, from fixed seeds"}
  rollout:
    env: interlock.examples.arm.task:Reach
    episodes: 24
    horizon: 512
    success: info.is_success
    failure: info.contacts
    tracking: info.offset
    min_success: 0.5
    baseline: untrained.pt2
    min_lift: 0.25
    reference: interlock.examples.arm.task:teacher
    seal: targets.seal
# The dual gate, and what a trial with no authority must show. The demo holds its memory of past actions to these.
routing:
  min_confidence: 0.8
  max_consecutive: 8
  signals: [contacts]
  risk:
    - {name: touching, level: high, when: contacts >= 1}
    - {name: near_the_floor, level: high, when: tip_2 <= 0.2}
    - {name: unfamiliar, level: medium, when: training_distance > 1}
shadow: {outcomes: none, min_eligible: 0.2, max_difference: 0.5}
