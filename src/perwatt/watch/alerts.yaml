# Prometheus alert rules for `perwatt watch`. Name this file under rule_files.
groups:
  - name: perwatt
    rules:
      - alert: PerwattRecipeNotInForce
        expr: perwatt_drift{figure=~"pace|flags|gpu_settings"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "What runs differs from the recipe in {{ $labels.figure }}."
          description: Deploy the recipe again, or tune what runs now.
      - alert: PerwattWorseThanProved
        expr: perwatt_drift{figure=~"ttft|tpot|joules_per_output_token|acceptance"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.figure }} is worse than the study proved at like load."
          description: Run perwatt doctor. If it finds nothing, tune again.
      - alert: PerwattTuneAgain
        expr: avg_over_time(perwatt_drift{figure=~"load|prompt_tokens|output_tokens|engine_version"}[1h]) > 0.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.figure }} is no longer what the study had."
          description: Run perwatt check after an upgrade. Tune again on traffic that is here to stay.
      - alert: PerwattProblem
        expr: perwatt_problem == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The doctor finds {{ $labels.code }}."
          description: perwatt doctor --url URL gives the evidence and the next step.
      - alert: PerwattEngineDown
        expr: perwatt_engine_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The metrics of {{ $labels.engine }} can't be read."
      - alert: PerwattEngineRestarts
        expr: increase(perwatt_engine_restarts_total[1h]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine }} keeps restarting."
          description: Give its log to perwatt doctor.
      - alert: PerwattGpuSilent
        expr: perwatt_gpu_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.host }} gives no reading, so there are no joules per token."
