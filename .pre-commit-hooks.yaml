- id: globalmode-rewrite
  name: globalmode rewrite
  description: Convert PyTorch code written for one device, in place.
  entry: globalmode rewrite --write
  language: python
  types: [python]
  require_serial: true
- id: globalmode-rewrite-check
  name: globalmode rewrite --check
  description: Fail if a file still has something to convert.
  entry: globalmode rewrite --check
  language: python
  types: [python]
  require_serial: true
