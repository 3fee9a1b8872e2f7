# A Dask Operator cluster with one GPU a worker, and a Job that runs a sweep on it. It needs:
#   - the image from deploy/Dockerfile, in place of "gmdist:latest";
#   - a Secret gmdist-tls with ca.crt, tls.crt and tls.key. Whoever holds it can run code on the cluster;
#   - a Secret gmdist-s3 with the AWS_* variables, and your bucket in the Job's last line.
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
---
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: gmdist
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: gmdist:latest
          args: [dask, scheduler, --protocol, tls, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:8787"]
          ports: [{ name: tcp-comm, containerPort: 8786 }]
          envFrom: [{ configMapRef: { name: gmdist-dask } }]
          volumeMounts: [{ name: tls, mountPath: /tls, readOnly: true }]
      volumes: [{ name: tls, secret: { secretName: gmdist-tls } }]
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: gmdist
        dask.org/component: scheduler
      ports: [{ name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm }]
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
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gmdist-run
spec:
  backoffLimit: 4                # a retry draws only what is missing
  template:
    spec:
      restartPolicy: Never
      volumes: [{ name: tls, secret: { secretName: gmdist-tls } }]
      containers:
        - name: client
          image: gmdist:latest
          envFrom: [{ configMapRef: { name: gmdist-dask } }, { secretRef: { name: gmdist-s3 } }]
          volumeMounts: [{ name: tls, mountPath: /tls, readOnly: true }]
          args: [gmdist, run, paper, --no-prefect, --device, cuda, --cluster, "tls://gmdist-scheduler:8786", --store, "s3://BUCKET/paper.zarr"]
