# yaml-language-server: $schema=schemas/profile.json
# The standard profile: what a slot gets for each setting that it leaves out. `interlock profile` prints it.
# To hold several slots to other values, copy the lines that you change, and name the copy under `profile:`.
gates:
  accuracy:
    min_rows: 100                       # Different holdout rows inside the regime that a verdict needs.
    min_groups: 5                       # Groups that a verdict needs, where the slot has `data.group`.
    confidence: 0.99                    # Of each one-sided bound.
    margin: 0.05                        # The share by which an output's RMSE may exceed a baseline's.
    error_rate_margin: 0.02             # What a classifier may add to a baseline's rate.
    overall_margin: 0                   # The share by which the score may exceed the incumbent's.
    slice_margin_factor: 2              # A slice has fewer rows, and this many times the margin.
    min_slice_rows: 30                  # Rows that a slice needs for a comparison.
  calibration:
    min_rows: 100                       # Different holdout rows inside the regime that a verdict needs.
    min_groups: 5                       # Groups that a verdict needs, where the slot has `data.group`.
    confidence: 0.95                    # Of each one-sided bound.
    levels: [0.5, 0.68, 0.8, 0.9, 0.95]  # The central intervals that are tested.
    tolerance: 0.1                      # How far coverage may lie from nominal, on either side.
    bin_tolerance: 0.2                  # The same, in each bin of sigma or confidence.
    centre_allowance: 0.1               # Extra room above nominal at levels under 0.8, where heavy tails crowd the centre.
    sigma_bins: 3                       # Bins of sigma, each with an equal share of the rows.
    max_crps_ratio: 1.1                 # The limit on the CRPS, over that of a constant sigma.
    bins: 15                            # Classification: bins of confidence, of equal width.
    max_ece: 0.05                       # Classification: the limit on the debiased ECE.
    max_plain_ece: 0.1                  # Classification: the limit on the plain ECE, which chance raises.
  envelope:
    require: proof                      # With `search`, a model that is neither proved nor breached passes, and is labelled so.
    max_steps: 1000000                  # The work that branch and bound may do. Verdicts replay.
    max_seconds: 300.0                  # A backstop. Reaching it blocks the gate and blames no model.
  parity:
    rows: 1024                          # Probes of each of the three kinds.
  abstention:
    min_rows: 100                       # Different holdout rows inside the regime that a verdict needs.
    min_groups: 5                       # Groups that a verdict needs, where the slot has `data.group`.
    confidence: 0.95                    # Of each one-sided bound.
    min_detection: 0.95                 # The share of far probes that must abstain, at every face.
    min_near_detection: 0.8             # The same for near probes.
    min_ood_detection: 0.9              # The same for the rows of `data.ood`.
    max_false_abstention: 0.1           # The share of rows inside the regime that may abstain.
    near: [0.1, 0.3]                    # How far past a face near probes lie, in widths of the regime. Far ones lie beyond.
    probes: 256                         # Near probes, and far ones, at each face.
  reproducibility:
    tolerance: 0.01                     # RMS difference, as a share of the standard deviation.
    control: true                       # Also train on shuffled labels, to catch a recipe that copies weights.
    warm_start: false                   # Allow a recipe that only fine-tunes weights which it brings along.
    timeout: 600                        # For each run of the recipe.
    memory: 8589934592                  # For each run. Torch itself counts.
looks:
  budget: 50                          # Candidates that one holdout may score. 1 certifies in a single look.
shadow:
  confidence: 0.975                   # Of each bound, over all looks at it together.
  min_samples: 1000                   # Steps with distinct, finite inputs that are not training rows.
  min_duration: 3600.0                # Time that the traffic must cover.
  max_gap: 300.0                      # Of a silence between batches, at most this much counts as time.
  seat_time: 604800.0                 # After this, an undecided model gives way to one that waits.
  supersede: false                    # A newer candidate that passes its gates retires those that wait.
  min_eligible: 0.2                   # Share of steps on which the dual gate would let the model act.
  max_latency: 0.05                   # The p95 of one step's processor time on the daemon's host.
  outcomes: required                  # `none` says that the true value is never measured; max_difference then decides.
  max_difference: 0.1                 # The p95 of the difference from what acted, as a share of the span of the limits.
canary:
  confidence: 0.975                   # Of each bound, over all looks at it together.
  min_samples: 1000                   # Steps with distinct, finite inputs that are not training rows.
  min_duration: 3600.0                # Time that the traffic must cover.
  max_gap: 300.0                      # Of a silence between batches, at most this much counts as time.
  min_share: 0.2                      # Share of their steps that the model must take.
  max_added_latency: 0.005            # By how much the model's p95 may exceed the fallback's.
  hazard_steps: 10                    # A hazard this many steps after a model step, or fewer, fails.
watch:
  confidence: 0.975                   # Of each bound, over all looks at it together.
  window: 10000                       # The latest steps and outcomes that the incumbent is judged on.
  min_outcomes: 100                   # Measured outcomes before error and coverage are judged.
  max_breaches: 10                    # Steps in the window whose command a controller must stop.
  max_drift: 2.0                      # Of any input from the training table, in standard deviations.
  rollback: false                     # Roll back one step when error or coverage is shown to be off limits.
promotion: operator
edge:
  precision: fp32                     # How the edge file stores its weight matrices.
  max_size: 268435456                 # Such as 500kB or 2MiB.
  export_timeout: 120                 # For loading and exporting, or running, an offline model.
  export_memory: 4294967296           # For the same. Torch itself counts.
