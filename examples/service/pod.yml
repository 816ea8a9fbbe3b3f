apiVersion: v1
kind: Pod
metadata:
  name: shop
spec:
  containers:
    - name: shop
      image: shop:latest
      command: [memwhy, run, -o, /recordings, --max-size, 256M, --metrics, "0.0.0.0:9464", --]
      args: [gunicorn, "shop:app"]
      ports:
        - name: memwhy
          containerPort: 9464
      resources:
        limits:
          memory: 2Gi
      volumeMounts:
        - name: recordings
          mountPath: /recordings
  volumes:
    # It outlives the container, so the next start can tell why the last one ended.
    - name: recordings
      emptyDir: {}
