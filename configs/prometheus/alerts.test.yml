# Run with `promtool test rules alerts.test.yml`. Each rule is quiet just before its time, and then fires for the
# series at fault alone.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - series: up{job="interlock",instance="plant"}
        values: 1 0x10
    alert_rule_test:
      - {alertname: InterlockDown, eval_time: 2m, exp_alerts: []}
      - alertname: InterlockDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: interlock, instance: plant}
            exp_annotations:
              summary: Interlock on plant does not answer
              description: Controllers keep their models, but nothing can be promoted or rolled back.
              runbook: docs/runbook.md#interlockdown

  - interval: 1m
    input_series:
      - series: up{job="interlock",instance="plant"}
        values: 1 stale
    alert_rule_test:
      - {alertname: InterlockNotScraped, eval_time: 5m, exp_alerts: []}
      - alertname: InterlockNotScraped
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock}
            exp_annotations:
              summary: Prometheus has no target for Interlock
              description: No other Interlock alert can fire until the job `interlock` has a target.
              runbook: docs/runbook.md#interlocknotscraped

  - interval: 1m
    input_series:
      - series: interlock_process_start_time_seconds{job="interlock",instance="plant"}
        values: 1 2 3 4x5
    alert_rule_test:
      - {alertname: InterlockRestarting, eval_time: 2m, exp_alerts: []}
      - alertname: InterlockRestarting
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant}
            exp_annotations:
              summary: Interlock on plant keeps restarting
              description: It started three times or more in 15 minutes.
              runbook: docs/runbook.md#interlockrestarting

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",kind="config"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="seat"}
        values: 1x201
    alert_rule_test:
      - {alertname: InterlockConfigRefused, eval_time: 5m, exp_alerts: []}
      - alertname: InterlockConfigRefused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, kind: config}
            exp_annotations:
              summary: An edit to the config on plant was refused
              description: The old config stays in force, and approvals are refused until it is mended.
              runbook: docs/runbook.md#interlockconfigrefused

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",kind="bug"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="seat"}
        values: 1x201
    alert_rule_test:
      - {alertname: InterlockBug, eval_time: 0m, exp_alerts: []}
      - alertname: InterlockBug
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, kind: bug}
            exp_annotations:
              summary: Interlock on plant met a bug of its own
              description: The work that met it waits, and no candidate is blamed. The log has the traceback.
              runbook: docs/runbook.md#interlockbug

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",kind="disk"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="seat"}
        values: 1x201
    alert_rule_test:
      - {alertname: InterlockStateUnwritable, eval_time: 1m, exp_alerts: []}
      - alertname: InterlockStateUnwritable
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: interlock, instance: plant, kind: disk}
            exp_annotations:
              summary: Interlock on plant cannot use its state folder
              description: No decision can be recorded, a rollback included.
              runbook: docs/runbook.md#interlockstateunwritable

  - interval: 1m
    input_series:
      - series: interlock_disk_free_bytes{job="interlock",instance="plant",folder="state"}
        values: 3e9 2e9x20
      - series: interlock_disk_free_bytes{job="interlock",instance="plant",folder="inbox"}
        values: 2.2e9x21
    alert_rule_test:
      - {alertname: InterlockDiskLow, eval_time: 10m, exp_alerts: []}
      - alertname: InterlockDiskLow
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, folder: state}
            exp_annotations:
              summary: The disk of the state on plant is nearly full
              description: Under 2 GiB are free.
              runbook: docs/runbook.md#interlockdisklow

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",kind="inbox"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="seat"}
        values: 1x201
    alert_rule_test:
      - {alertname: InterlockInboxUnreadable, eval_time: 5m, exp_alerts: []}
      - alertname: InterlockInboxUnreadable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, kind: inbox}
            exp_annotations:
              summary: The inbox on plant cannot be read
              description: No candidate can be taken from it.
              runbook: docs/runbook.md#interlockinboxunreadable

  - interval: 1m
    input_series:
      - series: interlock_inbox_last_scan_timestamp_seconds{job="interlock",instance="plant"}
        values: 0+60x10 600x30
    alert_rule_test:
      - {alertname: InterlockInboxStale, eval_time: 30m, exp_alerts: []}
      - alertname: InterlockInboxStale
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant}
            exp_annotations:
              summary: The inbox on plant is not being read
              description: No scan has ended in 15 minutes, so new candidates may be missed.
              runbook: docs/runbook.md#interlockinboxstale

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",kind="webhook"}
        values: 0 1x30
    alert_rule_test:
      - {alertname: InterlockWebhookFailing, eval_time: 15m, exp_alerts: []}
      - alertname: InterlockWebhookFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, kind: webhook}
            exp_annotations:
              summary: The webhook of plant is not accepted
              description: Transitions are kept, and will be sent in order once the receiver takes them.
              runbook: docs/runbook.md#interlockwebhookfailing

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",slot="heater",kind="data"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="data"}
        values: 0x201
    alert_rule_test:
      - {alertname: InterlockDataUnreadable, eval_time: 5m, exp_alerts: []}
      - alertname: InterlockDataUnreadable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, kind: data, slot: heater}
            exp_annotations:
              summary: A table of heater cannot be read
              description: No candidate for this slot can be judged.
              runbook: docs/runbook.md#interlockdataunreadable

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",slot="heater",kind="blocked"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="blocked"}
        values: 0x201
    alert_rule_test:
      - {alertname: InterlockCandidateBlocked, eval_time: 10m, exp_alerts: []}
      - alertname: InterlockCandidateBlocked
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, kind: blocked, slot: heater}
            exp_annotations:
              summary: A candidate for heater cannot be judged
              description: The machine or the slot's data is at fault. The candidate waits, and is tried again.
              runbook: docs/runbook.md#interlockcandidateblocked

  - interval: 1m
    input_series:
      - series: interlock_queue_oldest_age_seconds{job="interlock",instance="plant",slot="heater"}
        values: 7140+60x20
      - series: interlock_queue_oldest_age_seconds{job="interlock",instance="plant",slot="arm"}
        values: 7200x20
    alert_rule_test:
      - {alertname: InterlockQueueSlow, eval_time: 6m, exp_alerts: []}
      - alertname: InterlockQueueSlow
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, slot: heater}
            exp_annotations:
              summary: A candidate for heater has waited over two hours
              description: The queue is long, or a recipe or a rollout is slow.
              runbook: docs/runbook.md#interlockqueueslow

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",slot="heater",kind="looks"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="looks"}
        values: 0x201
    alert_rule_test:
      - {alertname: InterlockHoldoutLooksLow, eval_time: 0m, exp_alerts: []}
      - alertname: InterlockHoldoutLooksLow
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, kind: looks, slot: heater}
            exp_annotations:
              summary: The holdout of heater is nearly spent
              description: With no looks left, new candidates wait until there is a fresh holdout.
              runbook: docs/runbook.md#interlockholdoutlookslow

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",slot="heater",kind="trial"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="trial"}
        values: 0x201
    alert_rule_test:
      - {alertname: InterlockTrialHeldUp, eval_time: 10m, exp_alerts: []}
      - alertname: InterlockTrialHeldUp
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, kind: trial, slot: heater}
            exp_annotations:
              summary: Live traffic of heater cannot be judged
              description: A shadow, a canary or the watch of the promoted model makes no progress.
              runbook: docs/runbook.md#interlocktrialheldup

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",slot="heater",kind="seat"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="seat"}
        values: 0x201
    alert_rule_test:
      - {alertname: InterlockSeatOverdue, eval_time: 0m, exp_alerts: []}
      - alertname: InterlockSeatOverdue
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, kind: seat, slot: heater}
            exp_annotations:
              summary: A trial in heater has used up its time
              description: The model has too little evidence for a decision.
              runbook: docs/runbook.md#interlockseatoverdue

  - interval: 1m
    input_series:
      - series: interlock_awaiting_approval{job="interlock",instance="plant",slot="heater"}
        values: 0 1x300
      - series: interlock_awaiting_approval{job="interlock",instance="plant",slot="arm"}
        values: 0x301
    alert_rule_test:
      - {alertname: InterlockApprovalWaiting, eval_time: 240m, exp_alerts: []}
      - alertname: InterlockApprovalWaiting
        eval_time: 241m
        exp_alerts:
          - exp_labels: {severity: info, job: interlock, instance: plant, slot: heater}
            exp_annotations:
              summary: A model for heater waits for approval
              description: It passed shadow over four hours ago.
              runbook: docs/runbook.md#interlockapprovalwaiting

  - interval: 1m
    input_series:
      - series: interlock_slot_frozen{job="interlock",instance="plant",slot="heater"}
        values: 0 1x300
      - series: interlock_slot_frozen{job="interlock",instance="plant",slot="arm"}
        values: 0x301
    alert_rule_test:
      - {alertname: InterlockSlotFrozen, eval_time: 0m, exp_alerts: []}
      - alertname: InterlockSlotFrozen
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, slot: heater}
            exp_annotations:
              summary: Promotions in heater are stopped
              description: A rollback or a restore stopped them, and only an operator can resume.
              runbook: docs/runbook.md#interlockslotfrozen

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",slot="heater",kind="watch"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="watch"}
        values: 0x201
    alert_rule_test:
      - {alertname: InterlockWatchFailing, eval_time: 0m, exp_alerts: []}
      - alertname: InterlockWatchFailing
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, job: interlock, instance: plant, kind: watch, slot: heater}
            exp_annotations:
              summary: The promoted model of heater fails on live traffic
              description: It is past a limit of its watch, and still has authority.
              runbook: docs/runbook.md#interlockwatchfailing

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",slot="heater",kind="proof"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="proof"}
        values: 0x201
    alert_rule_test:
      - {alertname: InterlockProofFailed, eval_time: 1m, exp_alerts: []}
      - alertname: InterlockProofFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: interlock, instance: plant, kind: proof, slot: heater}
            exp_annotations:
              summary: A released model of heater is not proved under the present limits
              description: It is the incumbent or the rollback target. Controllers enforce the limits on each step.
              runbook: docs/runbook.md#interlockprooffailed

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",slot="heater",kind="certificate"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="certificate"}
        values: 0x201
    alert_rule_test:
      - {alertname: InterlockCertificateVoid, eval_time: 0m, exp_alerts: []}
      - alertname: InterlockCertificateVoid
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, kind: certificate, slot: heater}
            exp_annotations:
              summary: The certificate of the model in heater is void
              description: The policy was edited after the single look that certified it.
              runbook: docs/runbook.md#interlockcertificatevoid

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",kind="removed"}
        values: 0 1x200
    alert_rule_test:
      - {alertname: InterlockSlotRemoved, eval_time: 0m, exp_alerts: []}
      - alertname: InterlockSlotRemoved
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, job: interlock, instance: plant, kind: removed}
            exp_annotations:
              summary: A slot left the config while its model was live
              description: Its controllers keep that model, and no rollback or new limit reaches them.
              runbook: docs/runbook.md#interlockslotremoved

  - interval: 1m
    input_series:
      - series: interlock_alerts{job="interlock",instance="plant",slot="heater",kind="publish"}
        values: 0 1x200
      - series: interlock_alerts{job="interlock",instance="plant",slot="arm",kind="publish"}
        values: 0x201
    alert_rule_test:
      - {alertname: InterlockPublishFailing, eval_time: 1m, exp_alerts: []}
      - alertname: InterlockPublishFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: interlock, instance: plant, kind: publish, slot: heater}
            exp_annotations:
              summary: The release of heater is not published
              description: Controllers do not have what the ledger says they should run.
              runbook: docs/runbook.md#interlockpublishfailing

  - interval: 1m
    input_series:
      - series: interlock_metadata_expiry_timestamp_seconds{job="interlock",instance="plant",slot="heater",role="timestamp"}
        values: 345660x30
      - series: interlock_metadata_expiry_timestamp_seconds{job="interlock",instance="plant",slot="arm",role="timestamp"}
        values: 518400x30
    alert_rule_test:
      - {alertname: InterlockMetadataExpiring, eval_time: 11m, exp_alerts: []}
      - alertname: InterlockMetadataExpiring
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: interlock, instance: plant, slot: heater, role: timestamp}
            exp_annotations:
              summary: The release of heater is not being signed again
              description: It expires within four days. After that, controllers keep their models and refuse updates.
              runbook: docs/runbook.md#interlockmetadataexpiring

  - interval: 1m
    input_series:
      - series: interlock_metadata_expiry_timestamp_seconds{job="interlock",instance="plant",slot="heater",role="root"}
        values: 7776060x30
      - series: interlock_metadata_expiry_timestamp_seconds{job="interlock",instance="plant",slot="arm",role="root"}
        values: 7776060x30
    alert_rule_test:
      - {alertname: InterlockRootExpiring, eval_time: 11m, exp_alerts: []}
      - alertname: InterlockRootExpiring
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, role: root}
            exp_annotations:
              summary: The trust root of plant expires within 90 days
              description: After that, controllers refuse every release.
              runbook: docs/runbook.md#interlockrootexpiring

  - interval: 1m
    input_series:
      - series: interlock_controllers{job="interlock",instance="plant",slot="heater",release="behind"}
        values: 0 1x300
      - series: interlock_controllers{job="interlock",instance="plant",slot="arm",release="behind"}
        values: 0x301
    alert_rule_test:
      - {alertname: InterlockControllersBehind, eval_time: 5m, exp_alerts: []}
      - alertname: InterlockControllersBehind
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: interlock, instance: plant, slot: heater, release: behind}
            exp_annotations:
              summary: Controllers of heater do not run the last release
              description: They report, but have not taken it. After a rollback, they may still run the withdrawn model.
              runbook: docs/runbook.md#interlockcontrollersbehind

  - interval: 1m
    input_series:
      - series: interlock_controllers{job="interlock",instance="plant",slot="heater",release="silent"}
        values: 0 1x300
      - series: interlock_controllers{job="interlock",instance="plant",slot="arm",release="silent"}
        values: 0x301
    alert_rule_test:
      - {alertname: InterlockControllersSilent, eval_time: 10m, exp_alerts: []}
      - alertname: InterlockControllersSilent
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, slot: heater, release: silent}
            exp_annotations:
              summary: Controllers of heater do not report
              description: They keep their models, and a rollback would not reach them.
              runbook: docs/runbook.md#interlockcontrollerssilent

  - interval: 1m
    input_series:
      - series: interlock_controllers{job="interlock",instance="plant",slot="heater",release="held"}
        values: 0 1x300
      - series: interlock_controllers{job="interlock",instance="plant",slot="arm",release="held"}
        values: 0x301
    alert_rule_test:
      - {alertname: InterlockControllersHeld, eval_time: 60m, exp_alerts: []}
      - alertname: InterlockControllersHeld
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, slot: heater, release: held}
            exp_annotations:
              summary: Controllers of heater are held on an earlier model
              description: Someone reverted them on the machine over an hour ago.
              runbook: docs/runbook.md#interlockcontrollersheld

  - interval: 1m
    input_series:
      - series: interlock_controller_rejections_total{job="interlock",instance="plant",slot="heater",reason="broke_rule"}
        values: 0+1x60
      - series: interlock_controller_rejections_total{job="interlock",instance="plant",slot="heater",reason="abstained"}
        values: 0+100x60
      - series: interlock_controller_rejections_total{job="interlock",instance="plant",slot="arm",reason="broke_rule"}
        values: 0 50x59
    alert_rule_test:
      - {alertname: InterlockCommandsStopped, eval_time: 15m, exp_alerts: []}
      - alertname: InterlockCommandsStopped
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, slot: heater, reason: broke_rule}
            exp_annotations:
              summary: Controllers of heater keep stopping the model's commands (broke_rule)
              description: The fallback takes those steps. It has gone on for a quarter of an hour.
              runbook: docs/runbook.md#interlockcommandsstopped

  - interval: 1m
    input_series:
      - series: interlock_controllers_failing{job="interlock",instance="plant",slot="heater"}
        values: 0 1x300
      - series: interlock_controllers_failing{job="interlock",instance="plant",slot="arm"}
        values: 0x301
    alert_rule_test:
      - {alertname: InterlockControllersFailing, eval_time: 5m, exp_alerts: []}
      - alertname: InterlockControllersFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: interlock, instance: plant, slot: heater}
            exp_annotations:
              summary: Controllers of heater report an error
              description: A release was refused, or a model failed its self-test.
              runbook: docs/runbook.md#interlockcontrollersfailing
