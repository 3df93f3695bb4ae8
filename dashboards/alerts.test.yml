# promtool test rules dashboards/alerts.test.yml
#
# Samples are a minute apart. The instances a and b share a store wherever both appear.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a stall that lasts fires, and a short one does not
    interval: 1m
    input_series:
      - series: xdelay_release_stalled{instance="a", vhost="/", exchange="orders"}
        values: 0 1 1 1
      - series: xdelay_release_stalled{instance="a", vhost="/", exchange="mail"}
        values: 0 1 0 0
    alert_rule_test:
      - eval_time: 2m
        alertname: XdelayReleasesStalled
        exp_alerts:
          - exp_labels: { severity: critical, vhost: /, exchange: orders }
            exp_annotations:
              summary: The broker does not confirm releases to "orders" in /
              runbook_url: docs/operations.md#xdelayreleasesstalled

  - name: an overdue target fires once, and a paused one waits an hour
    interval: 1m
    input_series:
      - series: xdelay_oldest_overdue_seconds{instance="a", vhost="/", exchange="orders"}
        values: 0+60x70
      - series: xdelay_oldest_overdue_seconds{instance="b", vhost="/", exchange="orders"}
        values: 0+60x70
      - series: xdelay_paused{instance="a", vhost="/", exchange="orders"}
        values: 0x70
      - series: xdelay_oldest_overdue_seconds{instance="a", vhost="/", exchange="mail"}
        values: 0+60x70
      - series: xdelay_paused{instance="a", vhost="/", exchange="mail"}
        values: 1x70
    alert_rule_test:
      - { eval_time: 3m, alertname: XdelayOverdue, exp_alerts: [] }
      - eval_time: 5m
        alertname: XdelayOverdue
        exp_alerts:
          - exp_labels: { severity: critical, vhost: /, exchange: orders }
            exp_annotations:
              summary: A message for "orders" in / is 5m 0s overdue
              runbook_url: docs/operations.md#xdelayoverdue
      - { eval_time: 59m, alertname: XdelayPaused, exp_alerts: [] }
      - eval_time: 61m
        alertname: XdelayPaused
        exp_alerts:
          - exp_labels: { severity: warning, vhost: /, exchange: mail }
            exp_annotations:
              summary: Releases to "mail" in / have been paused for an hour
              runbook_url: docs/operations.md#xdelaypaused

  - name: a quota that stays full fires for its exchange
    interval: 1m
    input_series:
      - series: xdelay_quota_full{instance="a", vhost="/", exchange="orders"}
        values: 0 1x3
      - series: xdelay_quota_full{instance="a", vhost="/", exchange="mail"}
        values: 0 0 1 0 0
    alert_rule_test:
      - eval_time: 3m
        alertname: XdelayQuotaFull
        exp_alerts:
          - exp_labels: { severity: warning, vhost: /, exchange: orders }
            exp_annotations:
              summary: '"orders" in / has reached its quota, and takes no new messages'
              runbook_url: docs/operations.md#xdelayquotafull

  - name: lag fires for the slow target alone
    interval: 1m
    input_series:
      - series: xdelay_release_lag_seconds_bucket{instance="a", vhost="/", exchange="orders", le="1"}
        values: 0+90x20
      - series: xdelay_release_lag_seconds_bucket{instance="a", vhost="/", exchange="orders", le="2.5"}
        values: 0+100x20
      - series: xdelay_release_lag_seconds_bucket{instance="a", vhost="/", exchange="orders", le="+Inf"}
        values: 0+100x20
      - series: xdelay_release_lag_seconds_bucket{instance="a", vhost="/", exchange="mail", le="1"}
        values: 0+999x20
      - series: xdelay_release_lag_seconds_bucket{instance="a", vhost="/", exchange="mail", le="2.5"}
        values: 0+1000x20
      - series: xdelay_release_lag_seconds_bucket{instance="a", vhost="/", exchange="mail", le="+Inf"}
        values: 0+1000x20
    alert_rule_test:
      - { eval_time: 8m, alertname: XdelayLagHigh, exp_alerts: [] }
      - eval_time: 15m
        alertname: XdelayLagHigh
        exp_alerts:
          - exp_labels: { severity: warning, vhost: /, exchange: orders }
            exp_annotations:
              summary: Over 1% of releases to "orders" in / are more than 1 s late
              runbook_url: docs/operations.md#xdelaylaghigh

  - name: a backlog that two instances see is counted once
    interval: 1m
    input_series:
      - series: xdelay_intake_queue_messages{instance="a", vhost="/", queue="x-delayed"}
        values: 5000x10
      - series: xdelay_intake_queue_messages{instance="b", vhost="/", queue="x-delayed"}
        values: 5000x10
      - series: xdelay_intake_queue_messages{instance="a", vhost="/", queue="x-delayed.retry"}
        values: 600x10
      - series: xdelay_intake_queue_messages{instance="b", vhost="/", queue="x-delayed.retry"}
        values: 600x10
    alert_rule_test:
      - { eval_time: 4m, alertname: XdelayIntakeBacklog, exp_alerts: [] }
      - eval_time: 6m
        alertname: XdelayIntakeBacklog
        exp_alerts:
          - exp_labels: { severity: warning, vhost: /, queue: x-delayed }
            exp_annotations:
              summary: 'Messages pile up unread in x-delayed in /: 5000'
              runbook_url: docs/operations.md#xdelayintakebacklog

  - name: one message that keeps failing fires, and a short deploy does not
    interval: 1m
    input_series:
      - series: xdelay_release_failures_total{instance="a", vhost="/", exchange="orders", reason="unroutable"}
        values: 0 6 7 8 8 9 9 9 9 10 10x10
      - series: xdelay_release_failures_total{instance="a", vhost="/", exchange="mail", reason="unroutable"}
        values: 0 5 5x18
    alert_rule_test:
      - { eval_time: 3m, alertname: XdelayReleasesFailing, exp_alerts: [] }
      - eval_time: 5m
        alertname: XdelayReleasesFailing
        exp_alerts:
          - exp_labels: { severity: warning, vhost: /, exchange: orders, reason: unroutable }
            exp_annotations:
              summary: 'Releases to "orders" in / keep failing: unroutable'
              runbook_url: docs/operations.md#xdelayreleasesfailing
      - { eval_time: 15m, alertname: XdelayReleasesFailing, exp_alerts: [] }

  - name: dead letters are counted once, until they are gone
    interval: 1m
    input_series:
      - series: xdelay_dead_letter_queue_messages{instance="a", vhost="/"}
        values: 0 3x4 0x5
      - series: xdelay_dead_letter_queue_messages{instance="b", vhost="/"}
        values: 0 3x4 0x5
    alert_rule_test:
      - eval_time: 3m
        alertname: XdelayDeadLetters
        exp_alerts:
          - exp_labels: { severity: warning, vhost: / }
            exp_annotations:
              summary: 'Undelivered messages wait in x-delayed.dead in /: 3'
              runbook_url: docs/operations.md#xdelaydeadletters
      - { eval_time: 7m, alertname: XdelayDeadLetters, exp_alerts: [] }

  - name: dead letters that stay in the store fire, and ordinary messages do not
    interval: 1m
    input_series:
      - series: xdelay_pending_messages{instance="a", vhost="/", exchange="x-delayed.dead"}
        values: 2x15
      - series: xdelay_pending_messages{instance="b", vhost="/", exchange="x-delayed.dead"}
        values: 2x15
      - series: xdelay_pending_messages{instance="a", vhost="shop", exchange="orders"}
        values: 9x15
    alert_rule_test:
      - { eval_time: 9m, alertname: XdelayDeadLettersStuck, exp_alerts: [] }
      - eval_time: 11m
        alertname: XdelayDeadLettersStuck
        exp_alerts:
          - exp_labels: { severity: warning, vhost: / }
            exp_annotations:
              summary: 'The broker does not take dead letters in /: 2 stay in the store'
              runbook_url: docs/operations.md#xdelaydeadlettersstuck

  - name: a bypassed message fires, also as the first sample of its series
    interval: 1m
    input_series:
      - series: xdelay_bypassed_total{instance="a", vhost="/", exchange="orders"}
        values: 0x20 1x30
      - series: xdelay_bypassed_total{instance="a", vhost="/", exchange="mail"}
        values: _x21 1x30
    alert_rule_test:
      - { eval_time: 20m, alertname: XdelayBypassed, exp_alerts: [] }
      - eval_time: 25m
        alertname: XdelayBypassed
        exp_alerts:
          - exp_labels: { severity: warning, vhost: /, exchange: orders }
            exp_annotations:
              summary: Delayed messages reach "orders" in / without passing the gateway
              runbook_url: docs/operations.md#xdelaybypassed
          - exp_labels: { severity: warning, vhost: /, exchange: mail }
            exp_annotations:
              summary: Delayed messages reach "mail" in / without passing the gateway
              runbook_url: docs/operations.md#xdelaybypassed
      - { eval_time: 45m, alertname: XdelayBypassed, exp_alerts: [] }

  - name: refusals that go on fire, and a single one does not
    interval: 1m
    input_series:
      - series: xdelay_gateway_refusals_total{instance="a", code="406"}
        values: 1+1x20
      - series: xdelay_gateway_refusals_total{instance="a", code="403"}
        values: 1x3 2x17
    alert_rule_test:
      - { eval_time: 9m, alertname: XdelayGatewayRefusing, exp_alerts: [] }
      - eval_time: 15m
        alertname: XdelayGatewayRefusing
        exp_alerts:
          - exp_labels: { severity: warning, code: "406" }
            exp_annotations:
              summary: The gateway keeps refusing clients with the code 406
              runbook_url: docs/operations.md#xdelaygatewayrefusing

  - name: a sidecar that stops answering fires once, and other targets never
    interval: 1m
    input_series:
      - series: up{instance="a"}
        values: 1x5 0x20
      - series: xdelay_build_info{instance="a"}
        values: 1x5 stale
      - series: up{instance="database"}
        values: 0x25
    alert_rule_test:
      - { eval_time: 7m, alertname: XdelayDown, exp_alerts: [] }
      - eval_time: 20m
        alertname: XdelayDown
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: xdelay does not answer at a
              runbook_url: docs/operations.md#xdelaydown

  - name: a sidecar whose target is gone fires too
    interval: 1m
    input_series:
      - series: up{instance="a"}
        values: 1x5 stale
      - series: xdelay_build_info{instance="a"}
        values: 1x5 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: XdelayDown, exp_alerts: [] }
      - eval_time: 9m
        alertname: XdelayDown
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: xdelay does not answer
              runbook_url: docs/operations.md#xdelaydown

  - name: a lost broker is one alert, and an unread intake beside a working one is another
    interval: 1m
    input_series:
      - series: xdelay_broker_connected{instance="a", vhost="/"}
        values: 1 0 1 0x5 1x10
      - series: xdelay_intake_up{instance="a", vhost="/"}
        values: 1 0 1 0x16
    alert_rule_test:
      - { eval_time: 4m, alertname: XdelayBrokerUnreachable, exp_alerts: [] }
      - eval_time: 6m
        alertname: XdelayBrokerUnreachable
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, vhost: / }
            exp_annotations:
              summary: a has no connection to the broker's vhost /
              runbook_url: docs/operations.md#xdelaybrokerunreachable
      - { eval_time: 6m, alertname: XdelayIntakeNotRead, exp_alerts: [] }
      - { eval_time: 12m, alertname: XdelayBrokerUnreachable, exp_alerts: [] }
      - eval_time: 12m
        alertname: XdelayIntakeNotRead
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, vhost: / }
            exp_annotations:
              summary: a cannot read the intake in /
              runbook_url: docs/operations.md#xdelayintakenotread

  - name: a lost canary fires for an hour
    interval: 1m
    input_series:
      - series: xdelay_canary_lost_timestamp_seconds{instance="a", vhost="/"}
        values: 0x9 600x70
    alert_rule_test:
      - { eval_time: 9m, alertname: XdelayPolicyRemovesMessages, exp_alerts: [] }
      - eval_time: 11m
        alertname: XdelayPolicyRemovesMessages
        exp_alerts:
          - exp_labels: { severity: critical, vhost: / }
            exp_annotations:
              summary: A RabbitMQ policy removes messages from xdelay's queues in /
              runbook_url: docs/operations.md#xdelaypolicyremovesmessages
      - { eval_time: 71m, alertname: XdelayPolicyRemovesMessages, exp_alerts: [] }

  - name: a repair warns, and damaged messages fire until their list is removed
    interval: 1m
    input_series:
      - series: xdelay_damaged_messages{instance="a"}
        values: 0x4 3x4 0x4
      - series: xdelay_store_repairs_total{instance="a"}
        values: 0x4 1x9
    alert_rule_test:
      - { eval_time: 4m, alertname: XdelayMessagesDamaged, exp_alerts: [] }
      - { eval_time: 4m, alertname: XdelayStoreRepaired, exp_alerts: [] }
      - eval_time: 6m
        alertname: XdelayMessagesDamaged
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: Damage on the disk of a has cost messages
              runbook_url: docs/operations.md#xdelaymessagesdamaged
      - eval_time: 6m
        alertname: XdelayStoreRepaired
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: a has repaired damage on its disk
              runbook_url: docs/operations.md#xdelaystorerepaired
      - { eval_time: 12m, alertname: XdelayMessagesDamaged, exp_alerts: [] }

  - name: a closed vhost fires once for all instances, and not while it is being set up
    interval: 1m
    input_series:
      - series: xdelay_shim_unread{instance="a", vhost="shop"}
        values: 1x5
      - series: xdelay_shim_unread{instance="b", vhost="shop"}
        values: 1x5
    alert_rule_test:
      - { eval_time: 0m, alertname: XdelayVhostClosed, exp_alerts: [] }
      - eval_time: 2m
        alertname: XdelayVhostClosed
        exp_alerts:
          - exp_labels: { severity: critical, vhost: shop }
            exp_annotations:
              summary: Delayed messages wait in shop, where xdelay's user has no permissions
              runbook_url: docs/operations.md#xdelayvhostclosed

  - name: a lasting problem with the management API fires once, and a broker's restart does not
    interval: 1m
    input_series:
      - series: xdelay_management_problems{instance="a", kind="policy"}
        values: 2x9
      - series: xdelay_management_problems{instance="b", kind="policy"}
        values: 2x9
      - series: xdelay_management_problems{instance="a", kind="api"}
        values: 0x3 1x2 0x3
    alert_rule_test:
      - { eval_time: 4m, alertname: XdelayManagementProblem, exp_alerts: [] }
      - eval_time: 6m
        alertname: XdelayManagementProblem
        exp_alerts:
          - exp_labels: { severity: warning, kind: policy }
            exp_annotations:
              summary: The check of the management API reports a problem of the kind "policy"
              runbook_url: docs/operations.md#xdelaymanagementproblem

  - name: a replaced store fires once for all its instances
    interval: 1m
    input_series:
      - series: xdelay_store_replaced{instance="a", vhost="/"}
        values: 0x4 1x5
      - series: xdelay_store_replaced{instance="b", vhost="/"}
        values: 0x4 1x5
    alert_rule_test:
      - { eval_time: 4m, alertname: XdelayStoreReplaced, exp_alerts: [] }
      - eval_time: 6m
        alertname: XdelayStoreReplaced
        exp_alerts:
          - exp_labels: { severity: critical, vhost: / }
            exp_annotations:
              summary: A new store serves /, and may lack the old one's messages
              runbook_url: docs/operations.md#xdelaystorereplaced

  - name: a vhost that is not served needs a connection only while something is due
    interval: 1m
    input_series:
      - series: xdelay_broker_connected{instance="a", vhost="/"}
        values: 0x15
      - series: xdelay_oldest_overdue_seconds{instance="a", vhost="/", exchange="orders"}
        values: 0x8 60+60x6
    alert_rule_test:
      - { eval_time: 8m, alertname: XdelayBrokerUnreachable, exp_alerts: [] }
      - eval_time: 12m
        alertname: XdelayBrokerUnreachable
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, vhost: / }
            exp_annotations:
              summary: a has no connection to the broker's vhost /
              runbook_url: docs/operations.md#xdelaybrokerunreachable

  - name: a broker alarm and a full store each fire once
    interval: 1m
    input_series:
      - series: xdelay_broker_blocked{instance="a", vhost="/"}
        values: 0x2 1x10
      - series: xdelay_broker_blocked{instance="b", vhost="/"}
        values: 0x2 1x10
      - series: xdelay_store_full{instance="a"}
        values: 0x2 1x10
      - series: xdelay_store_full{instance="b"}
        values: 0x2 1x10
    alert_rule_test:
      - { eval_time: 3m, alertname: XdelayBrokerAlarm, exp_alerts: [] }
      - { eval_time: 3m, alertname: XdelayStoreFull, exp_alerts: [] }
      - eval_time: 6m
        alertname: XdelayBrokerAlarm
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: A memory or disk alarm on the broker holds releases back
              runbook_url: docs/operations.md#xdelaybrokeralarm
      - eval_time: 6m
        alertname: XdelayStoreFull
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: The store is full, and takes no new messages
              runbook_url: docs/operations.md#xdelaystorefull

  - name: only the instance that lost its store fires
    interval: 1m
    input_series:
      - series: xdelay_store_up{instance="a"}
        values: 1 0x5
      - series: xdelay_store_up{instance="b"}
        values: 1x6
    alert_rule_test:
      - { eval_time: 1m, alertname: XdelayStoreDown, exp_alerts: [] }
      - eval_time: 3m
        alertname: XdelayStoreDown
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: a cannot use its store
              runbook_url: docs/operations.md#xdelaystoredown

  - name: a disk fires when it is low or falls fast, and not when it falls slowly
    interval: 1m
    input_series:
      - series: xdelay_store_free_bytes{instance="low"}
        values: 500000000x30
      - series: xdelay_store_free_bytes{instance="fast"}
        values: 20000000000-100000000x30
      - series: xdelay_store_free_bytes{instance="slow"}
        values: 20000000000-1000000x30
    alert_rule_test:
      - { eval_time: 10m, alertname: XdelayDiskFilling, exp_alerts: [] }
      - eval_time: 25m
        alertname: XdelayDiskFilling
        exp_alerts:
          - exp_labels: { severity: warning, instance: low }
            exp_annotations:
              summary: The disk of low is nearly full, or will be within 4 hours
              runbook_url: docs/operations.md#xdelaydiskfilling
          - exp_labels: { severity: warning, instance: fast }
            exp_annotations:
              summary: The disk of fast is nearly full, or will be within 4 hours
              runbook_url: docs/operations.md#xdelaydiskfilling

  - name: slow commits fire, and quick ones do not
    interval: 1m
    input_series:
      - series: xdelay_store_commit_seconds_bucket{instance="a", le="0.25"}
        values: 0+90x20
      - series: xdelay_store_commit_seconds_bucket{instance="a", le="1"}
        values: 0+100x20
      - series: xdelay_store_commit_seconds_bucket{instance="a", le="+Inf"}
        values: 0+100x20
      - series: xdelay_store_commit_seconds_bucket{instance="b", le="0.25"}
        values: 0+100x20
      - series: xdelay_store_commit_seconds_bucket{instance="b", le="1"}
        values: 0+100x20
      - series: xdelay_store_commit_seconds_bucket{instance="b", le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - { eval_time: 8m, alertname: XdelayCommitsSlow, exp_alerts: [] }
      - eval_time: 15m
        alertname: XdelayCommitsSlow
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: Over 1% of commits on a take more than 250 ms
              runbook_url: docs/operations.md#xdelaycommitsslow
