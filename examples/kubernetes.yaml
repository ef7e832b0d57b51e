# For docs/distributed.md. Neither resource has been tried on a cluster.

# Reads each node's GPUs, as the trainer's user. For the full daemon, run the same command as a Deployment of
# one replica, without --gpus-only and the GPU settings. The journal's `host` is the trainer's pod, and the
# metric fp8guard_gpu_rank_info ties each rank to its GPU.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: fp8guard-gpus}
spec:
  selector: {matchLabels: {app: fp8guard-gpus}}
  template:
    metadata:
      labels: {app: fp8guard-gpus}
    spec:
      runtimeClassName: nvidia
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      securityContext: {runAsUser: 1000}
      containers:
        - name: daemon
          image: YOUR_IMAGE  # any with fp8guard; it needs no torch
          command: [fp8guard, serve, /runs, --gpus-only, --host, 0.0.0.0]
          env:  # sees the GPUs without taking one from the trainers
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - {name: FP8GUARD_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports: [{name: metrics, containerPort: 9488}]
          volumeMounts: [{name: runs, mountPath: /runs}]
      volumes: [{name: runs, persistentVolumeClaim: {claimName: runs}}]
---
# Add this to your training Job, so that a run which the guard has stopped is not started again.
apiVersion: batch/v1
kind: Job
spec:
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {operator: In, values: [93]}
  template:
    spec:
      restartPolicy: Never
