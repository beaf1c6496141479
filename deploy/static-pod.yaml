# The tracer as a static pod: copy this into the kubelet's manifests directory, usually
# /etc/kubernetes/manifests. It starts before the apiserver and records the node at once. It adds
# the cluster's state when a read-only kubeconfig appears at /var/lib/webhook-tracer/kubeconfig.
apiVersion: v1
kind: Pod
metadata:
  name: webhook-tracer
  namespace: kube-system
  labels:
    app.kubernetes.io/name: webhook-tracer
spec:
  priorityClassName: system-node-critical
  priority: 2000001000
  hostNetwork: true
  hostPID: true
  dnsPolicy: Default
  enableServiceLinks: false
  terminationGracePeriodSeconds: 10
  containers:
    - name: tracer
      image: localhost/webhook-tracer:0.1.0
      imagePullPolicy: IfNotPresent
      args:
        - record
        - --output=/var/log/webhook-tracer/
        - --output=-
        - --kubeconfig=/var/lib/webhook-tracer/kubeconfig
      env:
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
      securityContext:
        privileged: true
        readOnlyRootFilesystem: true
      resources:
        limits:
          memory: 192Mi
        requests:
          cpu: 10m
          memory: 48Mi
      volumeMounts:
        - name: traces
          mountPath: /var/log/webhook-tracer
        - name: kubeconfig
          mountPath: /var/lib/webhook-tracer
          readOnly: true
        - name: cgroup
          mountPath: /host/sys/fs/cgroup
          readOnly: true
  volumes:
    - name: traces
      hostPath:
        path: /var/log/webhook-tracer
        type: DirectoryOrCreate
    - name: kubeconfig
      hostPath:
        path: /var/lib/webhook-tracer
        type: DirectoryOrCreate
    - name: cgroup
      hostPath:
        path: /sys/fs/cgroup
        type: Directory
