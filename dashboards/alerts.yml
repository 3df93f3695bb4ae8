# Prometheus alert rules for xdelay. Test them with: promtool test rules dashboards/alerts.test.yml
#
# What instances on one store all report is reduced with `max`, so that it fires once. If one job
# covers several installations that `namespace` does not tell apart, add your label to each `by`.
groups:
  - name: xdelay.lateness
    rules:
      - alert: XdelayOverdue
        expr: |
          max by (job, namespace, vhost, exchange) (xdelay_oldest_overdue_seconds unless xdelay_paused == 1) > 60
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: 'A message for "{{ $labels.exchange }}" in {{ $labels.vhost }} is {{ $value | humanizeDuration }} overdue'
          runbook_url: docs/operations.md#xdelayoverdue

      # The broker can end a stall with a nack, and the next attempt then stalls again.
      - alert: XdelayReleasesStalled
        expr: max by (job, namespace, vhost, exchange) (max_over_time(xdelay_release_stalled[45s])) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'The broker does not confirm releases to "{{ $labels.exchange }}" in {{ $labels.vhost }}'
          runbook_url: docs/operations.md#xdelayreleasesstalled

      - alert: XdelayLagHigh
        expr: |
          histogram_quantile(0.99, sum by (job, namespace, vhost, exchange, le) (rate(xdelay_release_lag_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'Over 1% of releases to "{{ $labels.exchange }}" in {{ $labels.vhost }} are more than 1 s late'
          runbook_url: docs/operations.md#xdelaylaghigh

      - alert: XdelayPaused
        expr: max by (job, namespace, vhost, exchange) (xdelay_paused) == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: 'Releases to "{{ $labels.exchange }}" in {{ $labels.vhost }} have been paused for an hour'
          runbook_url: docs/operations.md#xdelaypaused

      # The least depth, so that a burst which drains does not count.
      - alert: XdelayIntakeBacklog
        expr: max by (job, namespace, vhost, queue) (min_over_time(xdelay_intake_queue_messages[1m])) > 1000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Messages pile up unread in {{ $labels.queue }} in {{ $labels.vhost }}: {{ $value }}"
          runbook_url: docs/operations.md#xdelayintakebacklog

  - name: xdelay.failures
    rules:
      - alert: XdelayReleasesFailing
        expr: sum by (job, namespace, vhost, exchange, reason) (increase(xdelay_release_failures_total[3m])) > 0
        for: 4m
        labels: { severity: warning }
        annotations:
          summary: 'Releases to "{{ $labels.exchange }}" in {{ $labels.vhost }} keep failing: {{ $labels.reason }}'
          runbook_url: docs/operations.md#xdelayreleasesfailing

      - alert: XdelayDeadLetters
        expr: max by (job, namespace, vhost) (xdelay_dead_letter_queue_messages) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Undelivered messages wait in x-delayed.dead in {{ $labels.vhost }}: {{ $value }}"
          runbook_url: docs/operations.md#xdelaydeadletters

      - alert: XdelayDeadLettersStuck
        expr: max by (job, namespace, vhost) (xdelay_pending_messages{exchange="x-delayed.dead"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The broker does not take dead letters in {{ $labels.vhost }}: {{ $value }} stay in the store"
          runbook_url: docs/operations.md#xdelaydeadlettersstuck

      # `increase` misses a series whose first sample is already above zero.
      - alert: XdelayBypassed
        expr: |
          sum by (job, namespace, vhost, exchange) (
            increase(xdelay_bypassed_total[15m]) > 0
            or (xdelay_bypassed_total > 0 unless xdelay_bypassed_total offset 15m)
          )
        labels: { severity: warning }
        annotations:
          summary: 'Delayed messages reach "{{ $labels.exchange }}" in {{ $labels.vhost }} without passing the gateway'
          runbook_url: docs/operations.md#xdelaybypassed

      - alert: XdelayGatewayRefusing
        expr: sum by (job, namespace, code) (increase(xdelay_gateway_refusals_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The gateway keeps refusing clients with the code {{ $labels.code }}
          runbook_url: docs/operations.md#xdelaygatewayrefusing

  - name: xdelay.health
    rules:
      # A target is known by what it once reported, so the job may have any name.
      - alert: XdelayDown
        expr: |
          (up == 0 and on (job, instance) last_over_time(xdelay_build_info[1d]))
          or on () absent(xdelay_build_info)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: 'xdelay does not answer{{ with $labels.instance }} at {{ . }}{{ end }}'
          runbook_url: docs/operations.md#xdelaydown

      # A vhost that xdelay does not serve needs a connection only when it has something to release.
      - alert: XdelayBrokerUnreachable
        expr: |
          xdelay_broker_connected == 0
          and on (job, instance, vhost) (xdelay_intake_up or xdelay_oldest_overdue_seconds > 0)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no connection to the broker's vhost {{ $labels.vhost }}"
          runbook_url: docs/operations.md#xdelaybrokerunreachable

      - alert: XdelayBrokerAlarm
        expr: max by (job, namespace) (xdelay_broker_blocked) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A memory or disk alarm on the broker holds releases back
          runbook_url: docs/operations.md#xdelaybrokeralarm

      - alert: XdelayIntakeNotRead
        expr: xdelay_intake_up == 0 unless xdelay_broker_connected == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot read the intake in {{ $labels.vhost }}"
          runbook_url: docs/operations.md#xdelayintakenotread

      - alert: XdelayVhostClosed
        expr: max by (job, namespace, vhost) (xdelay_shim_unread) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Delayed messages wait in {{ $labels.vhost }}, where xdelay's user has no permissions"
          runbook_url: docs/operations.md#xdelayvhostclosed

      - alert: XdelayPolicyRemovesMessages
        expr: |
          max by (job, namespace, vhost) (xdelay_canary_lost_timestamp_seconds > 0) > time() - 3600
        labels: { severity: critical }
        annotations:
          summary: "A RabbitMQ policy removes messages from xdelay's queues in {{ $labels.vhost }}"
          runbook_url: docs/operations.md#xdelaypolicyremovesmessages

      - alert: XdelayManagementProblem
        expr: max by (job, namespace, kind) (xdelay_management_problems) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: 'The check of the management API reports a problem of the kind "{{ $labels.kind }}"'
          runbook_url: docs/operations.md#xdelaymanagementproblem

      - alert: XdelayStoreReplaced
        expr: max by (job, namespace, vhost) (xdelay_store_replaced) == 1
        labels: { severity: critical }
        annotations:
          summary: "A new store serves {{ $labels.vhost }}, and may lack the old one's messages"
          runbook_url: docs/operations.md#xdelaystorereplaced

      - alert: XdelayMessagesDamaged
        expr: xdelay_damaged_messages > 0
        labels: { severity: critical }
        annotations:
          summary: "Damage on the disk of {{ $labels.instance }} has cost messages"
          runbook_url: docs/operations.md#xdelaymessagesdamaged

      - alert: XdelayStoreRepaired
        expr: xdelay_store_repairs_total > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has repaired damage on its disk"
          runbook_url: docs/operations.md#xdelaystorerepaired

      - alert: XdelayStoreDown
        expr: xdelay_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use its store"
          runbook_url: docs/operations.md#xdelaystoredown

      - alert: XdelayStoreFull
        expr: max by (job, namespace) (xdelay_store_full) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The store is full, and takes no new messages
          runbook_url: docs/operations.md#xdelaystorefull

      - alert: XdelayQuotaFull
        expr: max by (job, namespace, vhost, exchange) (xdelay_quota_full) == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: '"{{ $labels.exchange }}" in {{ $labels.vhost }} has reached its quota, and takes no new messages'
          runbook_url: docs/operations.md#xdelayquotafull

      - alert: XdelayDiskFilling
        expr: |
          xdelay_store_free_bytes < 2^30
          or (xdelay_store_free_bytes and predict_linear(xdelay_store_free_bytes[1h], 4 * 3600) < 2^28)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full, or will be within 4 hours"
          runbook_url: docs/operations.md#xdelaydiskfilling

      - alert: XdelayCommitsSlow
        expr: histogram_quantile(0.99, rate(xdelay_store_commit_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of commits on {{ $labels.instance }} take more than 250 ms"
          runbook_url: docs/operations.md#xdelaycommitsslow
