groups:
  - name: webhook-tracer
    rules:
      - alert: WebhookCallFailed
        expr: time() - webhook_tracer_last_finding_timestamp_seconds{severity="failure"} < 900
        labels:
          severity: warning
        annotations:
          summary: "Calls to webhook {{ $labels.service }} failed: {{ $labels.cause }}"
          description: Run `webhook-tracer collect`, then `webhook-tracer explain`, for the evidence and the fix.
      - alert: WebhookTracerLosingData
        expr: increase(webhook_tracer_output_lines_lost_total[15m]) > 0
        labels:
          severity: info
        annotations:
          summary: "webhook-tracer on {{ $labels.instance }} cannot write all of its trace"
          description: The node's disk is full, or the container runtime has stopped reading the pod's log.
