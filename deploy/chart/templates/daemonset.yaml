apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "webhook-tracer.name" . }}
  namespace: {{ .Values.namespace }}
  labels:
    {{- include "webhook-tracer.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "webhook-tracer.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "webhook-tracer.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "webhook-tracer.name" . }}
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      {{- if eq .Values.nodes "control-plane" }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
              - matchExpressions: [{key: node-role.kubernetes.io/controlplane, operator: Exists}]
              - matchExpressions: [{key: node-role.kubernetes.io/master, operator: Exists}]
              - matchExpressions: [{key: node.kubernetes.io/microk8s-controlplane, operator: Exists}]
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: tracer
          image: {{ include "webhook-tracer.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - record
            - --output=/var/log/webhook-tracer/
            - --output=-
            - --disk-budget={{ .Values.traces.diskBudget }}
            {{- with .Values.listen }}
            - --listen={{ ternary (printf "[%s]" .address) .address (contains ":" .address) }}:{{ .port }}
            {{- end }}
            {{- with .Values.apiServer }}
            - --api-server={{ . }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: http
              containerPort: {{ .Values.listen.port }}
          startupProbe:
            httpGet:
              path: /readyz
              {{- include "webhook-tracer.probe" . | nindent 14 }}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3600
          livenessProbe:
            httpGet:
              path: /healthz
              {{- include "webhook-tracer.probe" . | nindent 14 }}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 5
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - name: traces
              mountPath: /var/log/webhook-tracer
            - name: cgroup
              mountPath: /host/sys/fs/cgroup
              readOnly: true
      volumes:
        - name: traces
          hostPath:
            path: {{ .Values.traces.hostPath }}
            type: DirectoryOrCreate
        - name: cgroup
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
