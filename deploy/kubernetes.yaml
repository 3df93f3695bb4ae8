# One xdelay with a disk of its own, beside a RabbitMQ that is already there.
#
#   kubectl create secret generic xdelay --from-literal=amqp-url='amqp://xdelay:PASSWORD@rabbitmq:5672/%2f'
#   kubectl apply -f deploy/kubernetes.yaml
#
# If RabbitMQ has the shim, applications keep the broker's address: see docs/shim.md. If it has not,
# they connect to the gateway, xdelay:5680. For more than one replica, see docs/postgres.md.
apiVersion: v1
kind: Service
metadata:
  name: xdelay
  labels:
    app.kubernetes.io/name: xdelay
spec:
  selector:
    app.kubernetes.io/name: xdelay
  ports:
    - name: amqp
      port: 5680
      targetPort: amqp
    - name: http
      port: 15680
      targetPort: http
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: xdelay
spec:
  serviceName: xdelay
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: xdelay
  template:
    metadata:
      labels:
        app.kubernetes.io/name: xdelay
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "15680"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: xdelay
          # Build it from the Dockerfile, push it to your registry, and put its name here.
          image: xdelay:0.3.0
          env:
            - name: XDELAY_AMQP_URL_FILE
              value: /etc/xdelay/amqp-url
            - name: XDELAY_LOG_FORMAT
              value: json
          ports:
            - name: amqp
              containerPort: 5680
            - name: http
              containerPort: 15680
          # A start that upgrades the store opens no port until it has finished.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 1
            failureThreshold: 3900
          # Not tied to the broker: restarting xdelay would not bring that back.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          # No CPU limit: throttling makes messages late.
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /var/lib/xdelay
            - name: broker
              mountPath: /etc/xdelay
              readOnly: true
      volumes:
        - name: broker
          secret:
            secretName: xdelay
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
