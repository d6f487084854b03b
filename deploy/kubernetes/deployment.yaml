apiVersion: apps/v1
kind: Deployment
metadata:
  name: opserve
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels: {app.kubernetes.io/name: opserve}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: opserve}
    spec:
      # The Service would otherwise set OPSERVE_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The drain, the longest job and the longest stall.
      terminationGracePeriodSeconds: 160
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: opserve}
      containers:
        - name: opserve
          image: opserve:0.1.0
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: OPSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: opserve, key: api-key}
            # Long enough for every node to stop sending to a pod that is ending.
            - {name: OPSERVE_DRAIN_SECONDS, value: "5"}
          # The service sizes its workers, threads and admission by these limits.
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # To serve models, put a volume that holds them here.
        - name: models
          emptyDir: {}
        - name: tmp
          emptyDir: {sizeLimit: 16Mi}
