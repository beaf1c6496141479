apiVersion: v2
name: webhook-tracer
description: Records why a Kubernetes apiserver's webhook calls fail
type: application
version: 0.1.0
appVersion: 0.1.0
