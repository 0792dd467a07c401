name: A result from my GPU
description: Share what `python -m benchmarks.gpu` measured, whether or not it passed.
body:
  - type: textarea
    id: result
    attributes:
      label: The file fullres-gpu.json
      description: Drag it here, and say whether other programs were using the GPU.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: Output of `fullres doctor --json`
      render: json
