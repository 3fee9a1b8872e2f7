# A sweep as a Dask Operator job, with one GPU a worker. The operator deletes the workers when the sweep ends or fails.
# It needs:
#   - the image from deploy/Dockerfile, in place of "gmdist:latest";
#   - a Secret gmdist-tls with ca.crt, tls.crt and tls.key. Whoever holds it can run code on the cluster;
#   - a Secret gmdist-s3 with the AWS_* variables, and your bucket in place of BUCKET;
#   - the operator's namespace in the NetworkPolicy, if it is not dask-operator.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gmdist-dask
data:
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /tls/ca.crt
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /tls/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /tls/tls.key
  DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /tls/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /tls/tls.key
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /tls/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: /tls/tls.key
  # The operator has no certificate, so it retires workers through this API. Nothing else is served over HTTP.
  DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES: "['distributed.http.scheduler.api']"
---
# That API has no password, so only the operator may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gmdist-scheduler
spec:
  podSelector:
    matchLabels: { dask.org/cluster-name: gmdist, dask.org/component: scheduler }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 8786 }]
    - ports: [{ port: 8787 }]
      from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: dask-operator }
---
# The report is written here, under runs/, and outlives the job.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gmdist-reports
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 1Gi }
---
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: gmdist
spec:
  job:
    spec:
      restartPolicy: Never       # the workers are freed only once this pod has ended
      securityContext: { fsGroup: 1000 }
      containers:
        - name: client
          image: gmdist:latest
          workingDir: /reports
          # A retry draws only what is missing.
          command: [sh, -c, 'for attempt in 1 2 3; do "$@" && exit; done', sh]
          args: [gmdist, run, paper, --no-prefect, --device, auto, --cluster, "tls://gmdist-scheduler:8786", --store, "s3://BUCKET/paper.zarr"]
          env:                   # the other pods may still be waiting for a node, or for the image
            - { name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 5 minutes }
            - { name: DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT, value: 30 minutes }
          envFrom: [{ configMapRef: { name: gmdist-dask } }, { secretRef: { name: gmdist-s3 } }]
          volumeMounts: [{ name: tls, mountPath: /tls, readOnly: true }, { name: reports, mountPath: /reports }]
      volumes:
        - { name: tls, secret: { secretName: gmdist-tls } }
        - { name: reports, persistentVolumeClaim: { claimName: gmdist-reports } }
  cluster:
    spec:
      scheduler:
        spec:
          containers:
            - name: scheduler
              image: gmdist:latest
              args: [dask, scheduler, --protocol, tls, --port, "8786", --no-dashboard, --dashboard-address, "0.0.0.0:8787"]
              ports: [{ name: tcp-comm, containerPort: 8786 }, { name: http-dashboard, containerPort: 8787 }]
              envFrom: [{ configMapRef: { name: gmdist-dask } }]
              volumeMounts: [{ name: tls, mountPath: /tls, readOnly: true }]
          volumes: [{ name: tls, secret: { secretName: gmdist-tls } }]
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: gmdist
            dask.org/component: scheduler
          ports:                 # the operator looks for these names
            - { name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm }
            - { name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard }
      worker:
        replicas: 4
        spec:
          containers:
            - name: worker
              image: gmdist:latest
              args: [dask, worker, "tls://gmdist-scheduler:8786", --name, $(DASK_WORKER_NAME), --nthreads, "1", --no-dashboard, --dashboard-address, "127.0.0.1:8788"]
              envFrom: [{ configMapRef: { name: gmdist-dask } }, { secretRef: { name: gmdist-s3 } }]
              volumeMounts: [{ name: tls, mountPath: /tls, readOnly: true }]
              resources:
                limits: { nvidia.com/gpu: "1", cpu: "2", memory: 8Gi }
          volumes: [{ name: tls, secret: { secretName: gmdist-tls } }]
