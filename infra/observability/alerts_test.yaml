# promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
tests:
- name: acceptance falls from 80% to 10% after 90 minutes in one application only
  interval: 1m
  input_series:
  - {series: 'ray_foredraft_first_drafts_total{application="a"}', values: 0+100x120}
  - {series: 'ray_foredraft_right_first_drafts_total{application="a"}', values: 0+80x90 7210+10x29}
  - {series: 'ray_foredraft_first_drafts_total{application="b"}', values: 0+100x120}
  - {series: 'ray_foredraft_right_first_drafts_total{application="b"}', values: 0+20x120}
  - {series: 'ray_foredraft_drafter_broken{application="c"}', values: 0x105 1x15}
  alert_rule_test:
  - alertname: ForedraftAcceptanceCollapse
    eval_time: 90m
    exp_alerts: []
  - alertname: ForedraftAcceptanceCollapse
    eval_time: 103m
    exp_alerts:
    - exp_labels: {application: a, severity: warning}
      exp_annotations: {summary: "a: acceptance has halved, or the drafter is broken"}
  - alertname: ForedraftAcceptanceCollapse
    eval_time: 115m
    exp_alerts:
    - exp_labels: {application: a, severity: warning}
      exp_annotations: {summary: "a: acceptance has halved, or the drafter is broken"}
    - exp_labels: {application: c, severity: warning}
      exp_annotations: {summary: "c: acceptance has halved, or the drafter is broken"}

- name: one application is slower than its plain steps, one is faster, and one was slower before it fell idle
  interval: 1m
  input_series:
  - {series: 'ray_foredraft_rounds_total{application="a"}', values: 0+100x30}
  - {series: 'ray_foredraft_speedup{application="a"}', values: 0.8x30}
  - {series: 'ray_foredraft_proposal_length{application="a"}', values: 4x30}
  - {series: 'ray_foredraft_rounds_total{application="b"}', values: 0+100x30}
  - {series: 'ray_foredraft_speedup{application="b"}', values: 2x30}
  - {series: 'ray_foredraft_proposal_length{application="b"}', values: 4x30}
  - {series: 'ray_foredraft_rounds_total{application="c"}', values: 100x30}
  - {series: 'ray_foredraft_speedup{application="c"}', values: 0.8x30}
  - {series: 'ray_foredraft_proposal_length{application="c"}', values: 4x30}
  - {series: 'ray_foredraft_rounds_total{application="untimed"}', values: 0+100x30}
  - {series: 'ray_foredraft_speedup{application="untimed"}', values: 0x30}
  - {series: 'ray_foredraft_proposal_length{application="untimed"}', values: 4x30}
  alert_rule_test:
  - alertname: ForedraftSpeculationSlowerThanPlain
    eval_time: 20m
    exp_alerts:
    - exp_labels: {application: a, severity: warning}
      exp_annotations: {summary: "a: drafting costs more than it gains; use num_speculative_tokens auto"}

- name: one drafter is away for a minute, one for good, and one is always late
  interval: 1m
  input_series:
  - {series: 'ray_foredraft_drafter_connected{application="a"}', values: 1x4 0 1x10}
  - {series: 'ray_foredraft_drafter_connected{application="b"}', values: 1x4 0x11}
  - {series: 'ray_foredraft_rounds_total{application="c"}', values: 0+100x15}
  - {series: 'ray_foredraft_rounds_without_drafter_total{application="c"}', values: 0+90x15}
  alert_rule_test:
  - alertname: ForedraftDrafterDown
    eval_time: 9m
    exp_alerts:
    - exp_labels: {application: b, severity: warning}
      exp_annotations: {summary: "b: targets are decoding without their drafter"}
    - exp_labels: {application: c, severity: warning}
      exp_annotations: {summary: "c: targets are decoding without their drafter"}

- name: one target of two stalls for a minute, and is replaced
  interval: 1m
  input_series:
  - {series: 'ray_foredraft_target_stalled{application="a", replica="1"}', values: 0x4 1 stale}
  - {series: 'ray_foredraft_target_stalled{application="a", replica="2"}', values: 0x20}
  - {series: 'ray_foredraft_target_stalled{application="b", replica="3"}', values: 0x20}
  alert_rule_test:
  - alertname: ForedraftTargetStalled
    eval_time: 4m
    exp_alerts: []
  - alertname: ForedraftTargetStalled
    eval_time: 9m
    exp_alerts:
    - exp_labels: {application: a, severity: warning}
      exp_annotations: {summary: "a: a target's engine has had work and taken no step; see the replica's log"}
  - alertname: ForedraftTargetStalled
    eval_time: 18m
    exp_alerts: []
