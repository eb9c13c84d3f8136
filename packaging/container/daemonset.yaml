# ovd on every GPU node. docs/guide/deploy.md says how a pod reaches it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ovd-policy
  labels: {app.kubernetes.io/name: ovd}
data:
  policy.yaml: |
    # An edit takes effect with no restart. Check it first with `ovctl policy check`.
    version: 1
    defaults:
      first_call: auto
      run: auto
      use: auto
    rules:
      # - name: huge-rows
      #   match: {op: rms_norm, n: {min: 1048577}}
      #   use: reference
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ovd
  labels: {app.kubernetes.io/name: ovd}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ovd}
  # Two daemons cannot share a node's socket or state.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ovd}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      runtimeClassName: nvidia
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a hostPath as root, and fsGroup does not apply to one.
        - name: own-folders
          image: ovd:0.1.0
          command: [chown, "10001:10001", /run/ovd, /var/lib/ovd]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/ovd}
            - {name: state, mountPath: /var/lib/ovd}
      containers:
        - name: ovd
          image: ovd:0.1.0
          args: [--backend, cuda, --http, "0.0.0.0:9464"]
          # The runtime shows it every GPU. A request for nvidia.com/gpu would keep one from the jobs.
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          # No memory limit: at one, the whole container is killed. The policy bounds each compile.
          resources:
            requests: {cpu: 500m, memory: 2Gi}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          # Patient, since the daemon replaces a failed executor by itself.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            periodSeconds: 30
            failureThreshold: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/ovd}
            - {name: state, mountPath: /var/lib/ovd}
            # The whole folder: a subPath is never updated.
            - {name: policy, mountPath: /etc/ovd, readOnly: true}
            # For `ovctl override check`. The daemon writes nothing here.
            - {name: tmp, mountPath: /tmp}
      volumes:
        # On the node, so that the generation file and the denials outlive the pod.
        - name: socket
          hostPath: {path: /run/ovd, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/ovd, type: DirectoryOrCreate}
        - name: policy
          configMap: {name: ovd-policy}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
