# Each rule has a test in alerts.test.yml, and a section in docs/runbook.md.
groups:
  - name: interlock-daemon
    rules:
      - alert: InterlockDown
        expr: up{job="interlock"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Interlock on {{ $labels.instance }} does not answer
          description: Controllers keep their models, but nothing can be promoted or rolled back.
          runbook: docs/runbook.md#interlockdown

      - alert: InterlockNotScraped
        expr: absent(up{job="interlock"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus has no target for Interlock
          description: No other Interlock alert can fire until the job `interlock` has a target.
          runbook: docs/runbook.md#interlocknotscraped

      - alert: InterlockRestarting
        expr: changes(interlock_process_start_time_seconds[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: Interlock on {{ $labels.instance }} keeps restarting
          description: It started three times or more in 15 minutes.
          runbook: docs/runbook.md#interlockrestarting

      - alert: InterlockConfigRefused
        expr: interlock_alerts{kind="config"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An edit to the config on {{ $labels.instance }} was refused
          description: The old config stays in force, and approvals are refused until it is mended.
          runbook: docs/runbook.md#interlockconfigrefused

      - alert: InterlockBug
        expr: interlock_alerts{kind="bug"} > 0
        labels: {severity: warning}
        annotations:
          summary: Interlock on {{ $labels.instance }} met a bug of its own
          description: The work that met it waits, and no candidate is blamed. The log has the traceback.
          runbook: docs/runbook.md#interlockbug

      - alert: InterlockStateUnwritable
        expr: interlock_alerts{kind="disk"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Interlock on {{ $labels.instance }} cannot use its state folder
          description: No decision can be recorded, a rollback included.
          runbook: docs/runbook.md#interlockstateunwritable

      - alert: InterlockDiskLow
        expr: interlock_disk_free_bytes < 2 * 2^30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The disk of the {{ $labels.folder }} on {{ $labels.instance }} is nearly full
          description: Under 2 GiB are free.
          runbook: docs/runbook.md#interlockdisklow

      - alert: InterlockInboxUnreadable
        expr: interlock_alerts{kind="inbox"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The inbox on {{ $labels.instance }} cannot be read
          description: No candidate can be taken from it.
          runbook: docs/runbook.md#interlockinboxunreadable

      - alert: InterlockInboxStale
        expr: time() - interlock_inbox_last_scan_timestamp_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The inbox on {{ $labels.instance }} is not being read
          description: No scan has ended in 15 minutes, so new candidates may be missed.
          runbook: docs/runbook.md#interlockinboxstale

      - alert: InterlockWebhookFailing
        expr: interlock_alerts{kind="webhook"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The webhook of {{ $labels.instance }} is not accepted
          description: Transitions are kept, and will be sent in order once the receiver takes them.
          runbook: docs/runbook.md#interlockwebhookfailing

  - name: interlock-candidates
    rules:
      - alert: InterlockDataUnreadable
        expr: interlock_alerts{kind="data"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A table of {{ $labels.slot }} cannot be read
          description: No candidate for this slot can be judged.
          runbook: docs/runbook.md#interlockdataunreadable

      - alert: InterlockCandidateBlocked
        expr: interlock_alerts{kind="blocked"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A candidate for {{ $labels.slot }} cannot be judged
          description: The machine or the slot's data is at fault. The candidate waits, and is tried again.
          runbook: docs/runbook.md#interlockcandidateblocked

      - alert: InterlockQueueSlow
        expr: interlock_queue_oldest_age_seconds > 7200
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A candidate for {{ $labels.slot }} has waited over two hours
          description: The queue is long, or a recipe or a rollout is slow.
          runbook: docs/runbook.md#interlockqueueslow

      - alert: InterlockHoldoutLooksLow
        expr: interlock_alerts{kind="looks"} > 0
        labels: {severity: warning}
        annotations:
          summary: The holdout of {{ $labels.slot }} is nearly spent
          description: With no looks left, new candidates wait until there is a fresh holdout.
          runbook: docs/runbook.md#interlockholdoutlookslow

      - alert: InterlockTrialHeldUp
        expr: interlock_alerts{kind="trial"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Live traffic of {{ $labels.slot }} cannot be judged
          description: A shadow, a canary or the watch of the promoted model makes no progress.
          runbook: docs/runbook.md#interlocktrialheldup

      - alert: InterlockSeatOverdue
        expr: interlock_alerts{kind="seat"} > 0
        labels: {severity: warning}
        annotations:
          summary: A trial in {{ $labels.slot }} has used up its time
          description: The model has too little evidence for a decision.
          runbook: docs/runbook.md#interlockseatoverdue

      - alert: InterlockApprovalWaiting
        expr: interlock_awaiting_approval > 0
        for: 4h
        labels: {severity: info}
        annotations:
          summary: A model for {{ $labels.slot }} waits for approval
          description: It passed shadow over four hours ago.
          runbook: docs/runbook.md#interlockapprovalwaiting

      - alert: InterlockSlotFrozen
        expr: interlock_slot_frozen > 0
        labels: {severity: warning}
        annotations:
          summary: Promotions in {{ $labels.slot }} are stopped
          description: A rollback or a restore stopped them, and only an operator can resume.
          runbook: docs/runbook.md#interlockslotfrozen

  - name: interlock-releases
    rules:
      - alert: InterlockWatchFailing
        expr: interlock_alerts{kind="watch"} > 0
        labels: {severity: critical}
        annotations:
          summary: The promoted model of {{ $labels.slot }} fails on live traffic
          description: It is past a limit of its watch, and still has authority.
          runbook: docs/runbook.md#interlockwatchfailing

      - alert: InterlockCommandsStopped
        expr: >-
          increase(interlock_controller_rejections_total{
            reason=~"outside_limits|broke_rule|non_finite_output|model_error"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Controllers of {{ $labels.slot }} keep stopping the model's commands ({{ $labels.reason }})
          description: The fallback takes those steps. It has gone on for a quarter of an hour.
          runbook: docs/runbook.md#interlockcommandsstopped

      - alert: InterlockProofFailed
        expr: interlock_alerts{kind="proof"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A released model of {{ $labels.slot }} is not proved under the present limits
          description: It is the incumbent or the rollback target. Controllers enforce the limits on each step.
          runbook: docs/runbook.md#interlockprooffailed

      - alert: InterlockCertificateVoid
        expr: interlock_alerts{kind="certificate"} > 0
        labels: {severity: warning}
        annotations:
          summary: The certificate of the model in {{ $labels.slot }} is void
          description: The policy was edited after the single look that certified it.
          runbook: docs/runbook.md#interlockcertificatevoid

      - alert: InterlockSlotRemoved
        expr: interlock_alerts{kind="removed"} > 0
        labels: {severity: critical}
        annotations:
          summary: A slot left the config while its model was live
          description: Its controllers keep that model, and no rollback or new limit reaches them.
          runbook: docs/runbook.md#interlockslotremoved

      - alert: InterlockPublishFailing
        expr: interlock_alerts{kind="publish"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The release of {{ $labels.slot }} is not published
          description: Controllers do not have what the ledger says they should run.
          runbook: docs/runbook.md#interlockpublishfailing

      - alert: InterlockMetadataExpiring
        expr: interlock_metadata_expiry_timestamp_seconds{role="timestamp"} - time() < 4 * 86400
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The release of {{ $labels.slot }} is not being signed again
          description: It expires within four days. After that, controllers keep their models and refuse updates.
          runbook: docs/runbook.md#interlockmetadataexpiring

      - alert: InterlockRootExpiring
        expr: min without (slot) (interlock_metadata_expiry_timestamp_seconds{role="root"}) - time() < 90 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The trust root of {{ $labels.instance }} expires within 90 days
          description: After that, controllers refuse every release.
          runbook: docs/runbook.md#interlockrootexpiring

      - alert: InterlockControllersBehind
        expr: interlock_controllers{release="behind"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Controllers of {{ $labels.slot }} do not run the last release
          description: They report, but have not taken it. After a rollback, they may still run the withdrawn model.
          runbook: docs/runbook.md#interlockcontrollersbehind

      - alert: InterlockControllersSilent
        expr: interlock_controllers{release="silent"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Controllers of {{ $labels.slot }} do not report
          description: They keep their models, and a rollback would not reach them.
          runbook: docs/runbook.md#interlockcontrollerssilent

      - alert: InterlockControllersHeld
        expr: interlock_controllers{release="held"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Controllers of {{ $labels.slot }} are held on an earlier model
          description: Someone reverted them on the machine over an hour ago.
          runbook: docs/runbook.md#interlockcontrollersheld

      - alert: InterlockControllersFailing
        expr: interlock_controllers_failing > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Controllers of {{ $labels.slot }} report an error
          description: A release was refused, or a model failed its self-test.
          runbook: docs/runbook.md#interlockcontrollersfailing
