# One run on two pods. Set the image, the command and the GPUs, then: kubectl apply -f kubernetes.yaml
# The image needs your program, and meshfit with the extras cuda, k8s and gcs.
apiVersion: batch/v1
kind: Job
metadata:
  name: waves
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20 # A crash fails every pod, and each one counts.
  podReplacementPolicy: Failed # A new pod waits until the old one has saved.
  podFailurePolicy:
    rules:
      - action: Ignore # Stopped by SIGTERM: start again, and do not count it.
        onExitCodes: { operator: In, values: [75] }
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
      - action: FailJob # A mistake, which would only come again.
        onExitCodes: { operator: In, values: [2] }
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: waves
      subdomain: waves
      terminationGracePeriodSeconds: 120 # Time for two steps and a save.
      containers:
        - name: train
          image: IMAGE
          command:
            - meshfit
            - train
            - --config=waves.py
            - --config.workdir=gs://BUCKET/waves
            - --config.stall_seconds=600
          env:
            # Pods may wait long for a node, and those that have one wait for them.
            - { name: MESHFIT_JOIN_TIMEOUT, value: "86400" }
          resources:
            limits: { nvidia.com/gpu: 8 }
---
# Gives pod 0 the name waves-0.waves, at which the others find it.
apiVersion: v1
kind: Service
metadata:
  name: waves
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { job-name: waves }
---
# Lets each pod ask how many there are.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: waves
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: waves
rules:
  - { apiGroups: [""], resources: [pods, services], verbs: [list] }
  - { apiGroups: [batch], resources: [jobs], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: waves
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: waves }
subjects: [{ kind: ServiceAccount, name: waves }]
